"""Our spelling of the keywords that users bring to `sample` from PyMC, Stan and NumPyro."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

_ADVICE = {
    "target_accept adapt_delta target_accept_prob": "Write sampler=ppl.samplers.NUTS(target_accept={}).",
    "max_treedepth max_tree_depth maxdepth": "Write sampler=ppl.samplers.NUTS(max_treedepth={}).",
    "tune iter_warmup num_warmup": "Write warmup={}, or leave it out to warm up until the chains agree.",
    "random_seed rng_key random_state": "Write seed={}.",
    "iter_sampling num_samples": "Write draws={}.",
    "iter": "Write draws= for the iterations to keep, and warmup= for those to discard.",
    "num_chains": "Write chains={}.",
    "parallel_chains njobs": "Write cores={}.",
    "thinning": "Write thin={}.",
    "initvals inits start init_params": "Write init={{name: value}}.",
    "progressbar progress_bar show_progress": "Write progress={}.",
    "discard_tuned_samples": "Write save_warmup=True to keep the warm-up's draws.",
    "var_names pars": "Write keep=[names].",
    "step nuts_sampler algorithm": "Write sampler=, with one of ppl.list_samplers().",
    "nuts nuts_sampler_kwargs control": "Give settings to the sampler: sampler=ppl.samplers.NUTS(target_accept=0.9).",
    "return_inferencedata": "The result is always ArviZ's container.",
    "idata_kwargs": "For the pointwise log-likelihood, call ppl.log_likelihood(model, idata) afterwards.",
    "data": "Call the model function with its data, as in ppl.sample(model(x, y)).",
    "output_dir trace": "Write checkpoint=folder to stream the run to disk.",
}


def refuse_keywords(given: Mapping[str, Any], own: Iterable[str]) -> None:
    for keyword, value in given.items():
        near = [f"Did you mean {name}=?" for name in difflib.get_close_matches(keyword, own, 1)]
        shown = value if isinstance(value, int | float) else "..."
        known = [advice.format(shown) for names, advice in _ADVICE.items() if keyword in names.split()]
        raise TypeError(
            " ".join([f"sample() got an unexpected keyword argument {keyword!r}.", *(known or near)])
        )
