"""The cases with a recursion, a Gaussian process or differential equations: for ppl, Stan and PyMC."""

import numpy as np

import ppl


@ppl.model
def garch(data):
    mu = ppl.prior("mu", ppl.Flat())
    alpha0 = ppl.prior("alpha0", ppl.HalfFlat())
    alpha1 = ppl.prior("alpha1", ppl.Beta(1, 2))  # With the next, uniform on the triangle.
    beta1 = ppl.prior("beta1", ppl.Uniform(0, 1 - alpha1))
    series = ppl.Recursive(
        law=lambda variance: ppl.Normal(mu, np.sqrt(variance)),
        update=lambda variance, y: alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance,
        init=data["sigma1"] ** 2,
    )
    ppl.likelihood("y", series, data["y"])


@ppl.model
def hidden_markov(data):
    theta1 = ppl.prior("theta1", ppl.Dirichlet([1, 1]))
    theta2 = ppl.prior("theta2", ppl.Dirichlet([1, 1]))
    mu = ppl.prior("mu", ppl.Ordered(ppl.Truncated(ppl.Normal([3, 10], 1), lower=0)))
    ppl.likelihood("y", ppl.HiddenMarkov([theta1, theta2], ppl.Normal(mu, 1)), data["y"])


@ppl.model
def gaussian_process(data):
    rho = ppl.prior("rho", ppl.Gamma(25, 4))
    alpha = ppl.prior("alpha", ppl.HalfNormal(2))
    sigma = ppl.prior("sigma", ppl.HalfNormal(1))
    x = data["x"]
    cov = alpha**2 * np.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + sigma * np.eye(len(x))
    ppl.likelihood("y", ppl.MvNormal(0, cov), data["y"])


@ppl.model
def lotka_volterra(data):
    rates = ppl.Normal([1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05])
    theta = ppl.prior("theta", ppl.Truncated(rates, lower=0))
    z_init = ppl.prior("z_init", ppl.LogNormal(np.log(10), 1), shape=2)
    sigma = ppl.prior("sigma", ppl.LogNormal(-1, 1), shape=2)

    def slopes(t, z):
        hare, lynx = z
        return [(theta[0] - theta[1] * lynx) * hare, (theta[3] * hare - theta[2]) * lynx]

    z = ppl.odeint(slopes, z_init, data["ts"], t0=0, rtol=1e-5, atol=1e-3)  # The tolerances that Stan gets.
    ppl.likelihood("y_init", ppl.LogNormal(np.log(z_init), sigma), data["y_init"])
    ppl.likelihood("y", ppl.LogNormal(np.log(z), sigma), data["y"])


MODELS = {
    "garch-garch11": garch,
    "hmm_example-hmm_example": hidden_markov,
    "gp_pois_regr-gp_regr": gaussian_process,
    "hudson_lynx_hare-lotka_volterra": lotka_volterra,
}

STAN = {
    "garch-garch11": """
        data { int T; vector[T] y; real sigma1; }
        parameters {
          real mu; real<lower=0> alpha0;
          real<lower=0, upper=1> alpha1; real<lower=0, upper=1 - alpha1> beta1;
        }
        model {
          vector[T] pushes = alpha0 + alpha1 * square(y - mu);
          vector[T] variance;
          variance[1] = square(sigma1);
          for (t in 2:T) variance[t] = pushes[t - 1] + beta1 * variance[t - 1];
          y ~ normal(mu, sqrt(variance));
        }""",
    "hmm_example-hmm_example": """
        data { int N; int K; vector[N] y; }
        parameters { simplex[K] theta1; simplex[K] theta2; positive_ordered[K] mu; }
        model {
          vector[N] first = -0.5 * square(y - mu[1]);
          vector[N] second = -0.5 * square(y - mu[2]);
          vector[K] from1 = log(theta1);
          vector[K] from2 = log(theta2);
          real w1 = first[1];
          real w2 = second[1];
          for (t in 2:N) {
            real next1 = log_sum_exp(w1 + from1[1], w2 + from2[1]) + first[t];
            w2 = log_sum_exp(w1 + from1[2], w2 + from2[2]) + second[t];
            w1 = next1;
          }
          mu ~ normal([3, 10]', 1);
          target += log_sum_exp(w1, w2);
        }""",
    "gp_pois_regr-gp_regr": """
        data { int N; array[N] real x; vector[N] y; }
        parameters { real<lower=0> rho; real<lower=0> alpha; real<lower=0> sigma; }
        model {
          rho ~ gamma(25, 4); alpha ~ normal(0, 2); sigma ~ normal(0, 1);
          y ~ multi_normal_cholesky(
            rep_vector(0, N), cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), sigma)));
        }""",
    "hudson_lynx_hare-lotka_volterra": """
        functions {
          vector slopes(real t, vector z, vector theta) {
            return [(theta[1] - theta[2] * z[2]) * z[1], (theta[4] * z[1] - theta[3]) * z[2]]';
          }
        }
        data { int N; array[N] real ts; vector[2] y_init; array[N, 2] real y; }
        parameters { vector<lower=0>[4] theta; vector<lower=0>[2] z_init; vector<lower=0>[2] sigma; }
        model {
          array[N] vector[2] z = ode_rk45_tol(slopes, z_init, 0, ts, 1e-5, 1e-3, 500, theta);
          theta ~ normal([1, 0.05, 1, 0.05]', [0.5, 0.05, 0.5, 0.05]');
          z_init ~ lognormal(log(10), 1); sigma ~ lognormal(-1, 1);
          y_init ~ lognormal(log(z_init), sigma);
          for (k in 1:2) y[:, k] ~ lognormal(log(z[:, k]), sigma[k]);
        }""",
}


def pymc_gaussian_process(data):
    import pymc as pm

    rho, alpha, sigma = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2), pm.HalfNormal("sigma", 1)
    x = data["x"]
    cov = alpha**2 * pm.math.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + sigma * np.eye(len(x))
    pm.MvNormal("y", np.zeros(len(x)), cov, observed=data["y"])


PYMC = {"gp_pois_regr-gp_regr": pymc_gaussian_process}
