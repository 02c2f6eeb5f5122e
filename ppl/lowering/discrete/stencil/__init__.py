"""Any repeated local energy of discrete fields, compiled to vector code.

`pieces` reads the terms as tables over a few sites, `layers` turns those into what each site sees of its neighbours,
`packing` joins the layers of different sublattices, and `blocks` cuts the field into blocks of 64 sites, whose
neighbours are loaded at a few offsets. `batches` orders the blocks, and `sweep` updates them by `thresholds`, by
`weights` or `in_sequence`. `sums` adds an energy up in the same way.
"""
