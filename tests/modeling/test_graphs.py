"""Lattices and graphs have the edges that they should, and refuse what is not a graph."""

import pickle

import networkx as nx
import numpy as np
import pytest
from scipy import sparse

from ppl.modeling.graphs import Graph, Lattice


@pytest.mark.parametrize("shape", [(5,), (3, 4), (3, 5, 4), (1, 6)])
@pytest.mark.parametrize("periodic", [False, True])
def test_square_lattice_is_a_grid(shape, periodic):
    lattice = Lattice(shape, periodic=periodic)
    grid = nx.grid_graph(shape[::-1], periodic=periodic)
    grid.remove_edges_from(list(nx.selfloop_edges(grid)))
    expected = [
        sorted(np.ravel_multi_index(np.atleast_1d(end), shape) for end in edge) for edge in grid.edges
    ]
    assert sorted(np.sort(lattice.edges).tolist()) == sorted(expected)
    assert lattice.n_edges == len(expected)


@pytest.mark.parametrize(("kind", "degree", "girth"), [("triangular", 6, 3), ("honeycomb", 3, 6)])
def test_other_kinds(kind, degree, girth):
    graph = nx.Graph(Lattice((6, 8), periodic=True, kind=kind).edges.tolist())
    assert {d for _, d in graph.degree} == {degree}
    assert nx.girth(graph) == girth
    for shape, periodic in [
        ((4, 5), False),
        ((3, 5), False),
        ((4, 5), (True, False)),
        ((3, 4), (False, True)),
    ]:
        lattice = Lattice(shape, periodic=periodic, kind=kind)
        assert lattice.n_edges == len(lattice.edges)


def test_periodic_side_of_two_doubles_its_edges():
    assert Lattice(2, periodic=True).edges.tolist() == [[0, 1], [1, 0]]


def test_conversions_give_each_edge_once():
    matrix = np.array([[0, 2, 0], [2, 0, -3], [0, -3, 0]])
    expected = Graph(3, [(0, 1), (1, 2)], weights=[2, -3])
    for form in (matrix, np.triu(matrix), np.tril(matrix)):
        assert Graph.from_sparse(sparse.coo_matrix(form)) == expected
    assert Graph.from_networkx(nx.from_numpy_array(matrix)) == expected
    assert Graph.from_networkx(nx.Graph([("b", "a")])).nodes == ("b", "a")


@pytest.mark.parametrize("graph", [Lattice((2, 3), periodic=True), Graph(3, [(2, 0)]), Graph(2)])
def test_graphs_are_values(graph):
    copy = pickle.loads(pickle.dumps(graph))
    assert (copy, hash(copy), repr(copy)) == (graph, hash(graph), repr(graph))
    assert not copy.edges.flags.writeable
    with pytest.raises(AttributeError):
        graph.n = 4


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Lattice((4, 0), periodic=True), "side"),
        (lambda: Lattice((10**6, 10**6), periodic=True), "number of sites"),
        (lambda: Lattice((4, 4), periodic="no"), "periodic"),
        (lambda: Lattice((4, 3), periodic=True, kind="honeycomb"), "even"),
        (lambda: Graph(3, [(0, 1), (1, -1)]), "Edge 1"),
        (lambda: Graph(3, [(0, 1.5)]), "Edge 0"),
        (lambda: Graph(3, [(1, 1)]), "itself"),
        (lambda: Graph(3, [(0, 1)], weights=[np.nan]), "not finite"),
        (lambda: Graph.from_sparse([[0, 1], [2, 0]]), "symmetric"),
        (lambda: Graph.from_sparse([[1, 1], [1, 0]]), "diagonal"),
        (lambda: Graph.from_networkx(nx.DiGraph([(0, 1)])), "to_undirected"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_loop_is_named_by_its_label():
    with pytest.raises(ValueError, match="joins site 'b' to itself"):
        Graph(2, [(0, 1), (1, 1)], nodes="ab")
