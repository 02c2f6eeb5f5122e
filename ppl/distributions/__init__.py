"""Distributions, with PyMC's class names, parameter names and order, but for the LKJ laws."""

from ppl.compiler import vector_special  # noqa: F401  (Registers the vector code of the normal CDF.)
from ppl.distributions import supports
from ppl.distributions.base import Distribution
from ppl.distributions.bounded import (
    Beta,
    ChiSquared,
    Gamma,
    InverseGamma,
    LogNormal,
    Pareto,
    VonMises,
    Weibull,
)
from ppl.distributions.categorical import (
    Categorical,
    Dirichlet,
    DirichletMultinomial,
    Multinomial,
    OrderedLogistic,
    OrderedProbit,
)
from ppl.distributions.continuous import (
    Cauchy,
    Exponential,
    Flat,
    Gumbel,
    HalfCauchy,
    HalfFlat,
    HalfNormal,
    HalfStudentT,
    Laplace,
    Logistic,
    Normal,
    SkewNormal,
    StudentT,
    Uniform,
)
from ppl.distributions.discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    DiscreteFlat,
    DiscreteUniform,
    Geometric,
    NegativeBinomial,
    Poisson,
)
from ppl.distributions.mixture import (
    Hurdle,
    HurdleGamma,
    HurdleLogNormal,
    HurdleNegativeBinomial,
    HurdlePoisson,
    Mixture,
    NormalMixture,
    ZeroInflated,
    ZeroInflatedBinomial,
    ZeroInflatedNegativeBinomial,
    ZeroInflatedPoisson,
)
from ppl.distributions.multivariate.autoregressive import CAR
from ppl.distributions.multivariate.contrasts import ICAR, ZeroSumNormal
from ppl.distributions.multivariate.correlated import LKJCholesky, LKJCorr, MvNormal, MvStudentT
from ppl.distributions.multivariate.independent import Independent
from ppl.distributions.ordered import Ordered
from ppl.distributions.restricted import Censored, Truncated, TruncatedNormal
from ppl.distributions.skewed import AsymmetricLaplace, ExGaussian, GenExtreme, Wald
from ppl.distributions.timeseries.hidden_markov import HiddenMarkov
from ppl.distributions.timeseries.recursive import Recursive
from ppl.distributions.timeseries.series import AR, GaussianRandomWalk
from ppl.distributions.timeseries.state_space import StateSpace

__all__ = [
    "AR",
    "CAR",
    "ICAR",
    "AsymmetricLaplace",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Censored",
    "ChiSquared",
    "Dirichlet",
    "DirichletMultinomial",
    "DiscreteFlat",
    "DiscreteUniform",
    "Distribution",
    "ExGaussian",
    "Exponential",
    "Flat",
    "Gamma",
    "GaussianRandomWalk",
    "GenExtreme",
    "Geometric",
    "Gumbel",
    "HalfCauchy",
    "HalfFlat",
    "HalfNormal",
    "HalfStudentT",
    "HiddenMarkov",
    "Hurdle",
    "HurdleGamma",
    "HurdleLogNormal",
    "HurdleNegativeBinomial",
    "HurdlePoisson",
    "Independent",
    "InverseGamma",
    "LKJCholesky",
    "LKJCorr",
    "Laplace",
    "LogNormal",
    "Logistic",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "MvStudentT",
    "NegativeBinomial",
    "Normal",
    "NormalMixture",
    "Ordered",
    "OrderedLogistic",
    "OrderedProbit",
    "Pareto",
    "Poisson",
    "Recursive",
    "SkewNormal",
    "StateSpace",
    "StudentT",
    "Truncated",
    "TruncatedNormal",
    "Uniform",
    "VonMises",
    "Wald",
    "Weibull",
    "ZeroInflated",
    "ZeroInflatedBinomial",
    "ZeroInflatedNegativeBinomial",
    "ZeroInflatedPoisson",
    "ZeroSumNormal",
    "supports",
]
