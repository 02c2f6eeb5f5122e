"""The models of `cases` for Stan and PyMC, with the same variables, and each engine's fastest usual spelling.

A PyMC case is a function of the data that declares its variables in the current model.
"""

import numpy as np
import pymc as pm
import series_cases
from cases import CENTRED, RADON


def stan(data, parameters, model):
    return f"data {{ {data} }}\nparameters {{ {parameters} }}\nmodel {{ {model} }}"


DESIGN = "int N; int K; matrix[N, K] X;"
SCHOOLS = "int J; vector[J] y; vector[J] sigma;"
SCHOOLS_MODEL = "mu ~ normal(0, 5); tau ~ cauchy(0, 5); theta ~ normal(mu, tau); y ~ normal(theta, sigma);"
GROUPS = dict(zip("abcde", ("age", "edu", "age_edu", "state", "region_full")))


def stan_regression(priors, intercept="", slopes="beta"):
    return stan(
        f"{DESIGN} vector[N] y;",
        f"vector[K] {slopes}; real<lower=0> sigma;" + (f" real {intercept};" if intercept else ""),
        f"{priors} y ~ normal_id_glm(X, {intercept or 0}, {slopes}, sigma);",
    )


STAN = {
    "line": stan(
        "int N; vector[N] x; vector[N] y;",
        "real a; real b; real<lower=0> sigma;",
        "a ~ normal(0, 10); b ~ normal(0, 10); sigma ~ normal(0, 5); y ~ normal(a * x + b, sigma);",
    ),
    "counts": stan(
        f"{DESIGN} array[N] int y;",
        "real alpha; vector[K] beta; real<lower=0> phi;",
        """alpha ~ normal(0, 5); beta ~ normal(0, 2); phi ~ exponential(0.2);
        y ~ neg_binomial_2_log_glm(X, alpha, beta, phi);""",
    ),
    "heavy-tailed": stan(
        "int N; vector[N] x; vector[N] y;",
        "real height; real base; real<lower=0> rate; real<lower=0> sigma; real<lower=0> nu;",
        """height ~ normal(0, 10); base ~ normal(0, 10); rate ~ lognormal(0, 1); sigma ~ normal(0, 2);
        nu ~ gamma(2, 0.1); y ~ student_t(nu, base + height * exp(-rate * x), sigma);""",
    ),
    "many-groups": stan(
        f"{DESIGN} int J; array[N] int group; array[N] int y;",
        "real mu; real<lower=0> tau; vector<offset=mu, multiplier=tau>[J] effect; vector[K] beta;",
        """mu ~ normal(0, 2); tau ~ normal(0, 1); effect ~ normal(mu, tau); beta ~ normal(0, 2);
        y ~ bernoulli_logit_glm(X, effect[group], beta);""",
    ),
    "wide": stan_regression("beta ~ normal(0, 10); sigma ~ normal(0, 10);"),
    "arK-arK": stan_regression(
        "alpha ~ normal(0, 10); beta ~ normal(0, 10); sigma ~ cauchy(0, 2.5);", "alpha"
    ),
    "diamonds-diamonds": stan_regression(
        "b ~ std_normal(); Intercept ~ student_t(3, 8, 10); sigma ~ student_t(3, 0, 10);", "Intercept", "b"
    ),
    "earnings-earn_height": stan_regression(""),
    CENTRED: stan(SCHOOLS, "real mu; real<lower=0> tau; vector[J] theta;", SCHOOLS_MODEL),
    "eight_schools-eight_schools_noncentered": f"""
        data {{ {SCHOOLS} }}
        parameters {{ real mu; real<lower=0> tau; vector[J] z; }}
        transformed parameters {{ vector[J] theta = mu + tau * z; }}
        model {{ mu ~ normal(0, 5); tau ~ cauchy(0, 5); z ~ std_normal(); y ~ normal(theta, sigma); }}""",
    "election88-election88_full": f"""
        data {{
            int N; vector[N] black; vector[N] female; vector[N] v_prev_full; array[N] int y;
            {" ".join(f"int n_{group}; array[N] int {group};" for group in GROUPS.values())}
        }}
        transformed data {{
            matrix[N, 5] X = append_col(append_col(rep_vector(1, N), append_col(black, female)),
                                        append_col(v_prev_full, black .* female));
        }}
        parameters {{
            vector[5] beta;
            {" ".join(f"real<lower=0, upper=100> sigma_{n}; vector[n_{g}] {n};" for n, g in GROUPS.items())}
        }}
        model {{
            beta ~ normal(0, 100);
            {" ".join(f"{name} ~ normal(0, sigma_{name});" for name in GROUPS)}
            y ~ bernoulli_logit_glm(X, {" + ".join(f"{n}[{g}]" for n, g in GROUPS.items())}, beta);
        }}""",
    "irt_2pl-irt_2pl": stan(
        "int I; int J; array[I, J] int y;",
        """real<lower=0> sigma_theta; real<lower=0> sigma_a; real<lower=0> sigma_b; real mu_b;
        vector[J] theta; vector<lower=0>[I] a; vector[I] b;""",
        """sigma_theta ~ cauchy(0, 2); sigma_a ~ cauchy(0, 2); sigma_b ~ cauchy(0, 2); mu_b ~ normal(0, 5);
        theta ~ normal(0, sigma_theta); a ~ lognormal(0, sigma_a); b ~ normal(mu_b, sigma_b);
        for (i in 1:I) y[i] ~ bernoulli_logit(a[i] * (theta - b[i]));""",
    ),
    "kidiq-kidscore_interaction": stan_regression("sigma ~ cauchy(0, 2.5);"),
    "low_dim_gauss_mix-low_dim_gauss_mix": stan(
        "int N; vector[N] y;",
        "ordered[2] mu; vector<lower=0>[2] sigma; real<lower=0, upper=1> theta;",
        """mu ~ normal(0, 2); sigma ~ normal(0, 2); theta ~ beta(5, 5);
        for (n in 1:N)
            target += log_mix(theta, normal_lpdf(y[n] | mu[1], sigma[1]), normal_lpdf(y[n] | mu[2], sigma[2]));""",
    ),
    "mesquite-logmesquite": stan_regression(""),
    RADON: """
        data { int N; int J; array[N] int county_idx; vector[N] floor_measure; vector[N] log_radon; }
        parameters {
            real mu_alpha; real mu_beta; real<lower=0> sigma_alpha; real<lower=0> sigma_beta;
            real<lower=0> sigma_y; vector[J] u; vector[J] v;
        }
        transformed parameters {
            vector[J] alpha = mu_alpha + sigma_alpha * u; vector[J] beta = mu_beta + sigma_beta * v;
        }
        model {
            mu_alpha ~ normal(0, 10); mu_beta ~ normal(0, 10); u ~ std_normal(); v ~ std_normal();
            sigma_alpha ~ std_normal(); sigma_beta ~ std_normal(); sigma_y ~ std_normal();
            log_radon ~ normal(alpha[county_idx] + beta[county_idx] .* floor_measure, sigma_y);
        }""",
    "sblrc-blr": stan_regression("beta ~ normal(0, 10); sigma ~ normal(0, 10);"),
    "wells_data-wells_dist100ars_model": stan(
        f"{DESIGN} array[N] int y;", "real alpha; vector[K] beta;", "y ~ bernoulli_logit_glm(X, alpha, beta);"
    ),
    **series_cases.STAN,
}


def line(data):
    mean = pm.Normal("a", 0, 10) * data["x"] + pm.Normal("b", 0, 10)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=data["y"])


def linear(data, slopes, sigma, intercept=0):
    pm.Normal("y", intercept + data["X"] @ slopes, sigma, observed=data["y"])


def normal_regression(data):
    linear(data, pm.Normal("beta", 0, 10, shape=data["K"]), pm.HalfNormal("sigma", 10))


def flat_regression(data):
    linear(data, pm.Flat("beta", shape=data["K"]), pm.HalfFlat("sigma"))


def kidiq(data):
    linear(data, pm.Flat("beta", shape=data["K"]), pm.HalfCauchy("sigma", 2.5))


def autoregression(data):
    beta = pm.Normal("beta", 0, 10, shape=data["K"])
    linear(data, beta, pm.HalfCauchy("sigma", 2.5), pm.Normal("alpha", 0, 10))


def diamonds(data):
    b, sigma = pm.Normal("b", 0, 1, shape=data["K"]), pm.HalfStudentT("sigma", nu=3, sigma=10)
    linear(data, b, sigma, pm.StudentT("Intercept", nu=3, mu=8, sigma=10))


def noncentred(name, mu, sigma, shape):
    return pm.Deterministic(name, mu + sigma * pm.Normal(f"{name}_raw", shape=shape))


def schools(data, normal=pm.Normal):
    theta = normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=data["J"])
    pm.Normal("y", theta, data["sigma"], observed=data["y"])


def election(data):
    black, female = data["black"], data["female"]
    X = np.column_stack([np.ones(data["N"]), black, female, data["v_prev_full"], black * female])
    eta = X @ pm.Normal("beta", 0, 100, shape=5)
    for name, group in GROUPS.items():
        eta += pm.Normal(name, 0, pm.Uniform(f"sigma_{name}", 0, 100), shape=data[f"n_{group}"])[
            data[group] - 1
        ]
    pm.Bernoulli("y", logit_p=eta, observed=data["y"])


def item_response(data):
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=data["J"])
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=data["I"])
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=data["I"])
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=data["y"])


def mixture(data):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[-1, 1])
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pm.math.stack([theta, 1 - theta]), mu, sigma, observed=data["y"])


def radon(data):
    alpha, beta = (
        noncentred(name, pm.Normal(f"mu_{name}", 0, 10), pm.HalfNormal(f"sigma_{name}", 1), data["J"])
        for name in ("alpha", "beta")
    )
    county = data["county_idx"] - 1
    mean = alpha[county] + beta[county] * data["floor_measure"]
    pm.Normal("y", mean, pm.HalfNormal("sigma_y", 1), observed=data["log_radon"])


def wells(data):
    pm.Bernoulli(
        "y", logit_p=pm.Flat("alpha") + data["X"] @ pm.Flat("beta", shape=data["K"]), observed=data["y"]
    )


def counts(data):
    eta = pm.Normal("alpha", 0, 5) + data["X"] @ pm.Normal("beta", 0, 2, shape=data["K"])
    pm.NegativeBinomial("y", pm.math.exp(eta), pm.Exponential("phi", 0.2), observed=data["y"])


def decay(data):
    shape = pm.math.exp(-pm.LogNormal("rate", 0, 1) * data["x"])
    curve = pm.Normal("base", 0, 10) + pm.Normal("height", 0, 10) * shape
    pm.StudentT("y", nu=pm.Gamma("nu", 2, 0.1), mu=curve, sigma=pm.HalfNormal("sigma", 2), observed=data["y"])


def groups(data):
    effect = noncentred("effect", pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 1), data["J"])
    eta = effect[data["group"] - 1] + data["X"] @ pm.Normal("beta", 0, 2, shape=data["K"])
    pm.Bernoulli("y", logit_p=eta, observed=data["y"])


PYMC = {
    "line": line,
    "counts": counts,
    "heavy-tailed": decay,
    "many-groups": groups,
    "wide": normal_regression,
    "arK-arK": autoregression,
    "diamonds-diamonds": diamonds,
    "earnings-earn_height": flat_regression,
    CENTRED: schools,
    "eight_schools-eight_schools_noncentered": lambda data: schools(data, noncentred),
    "election88-election88_full": election,
    "irt_2pl-irt_2pl": item_response,
    "kidiq-kidscore_interaction": kidiq,
    "low_dim_gauss_mix-low_dim_gauss_mix": mixture,
    "mesquite-logmesquite": flat_regression,
    RADON: radon,
    "sblrc-blr": normal_regression,
    "wells_data-wells_dist100ars_model": wells,
    **series_cases.PYMC,
}
