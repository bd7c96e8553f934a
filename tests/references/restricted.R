# Makes tests/data/restricted.json from tests/data/unbalanced.csv and the example data.
# Run from the root of the project: Rscript tests/references/restricted.R
suppressMessages({library(lmerTest); library(emmeans); library(jsonlite)})
emm_options(lmer.df = "satterthwaite")

# Twelve unequal sites in three arms, three visits within sites, and a covariate.
set.seed(1)
site <- rep(1:12, c(4, 15, 7, 9, 22, 5, 12, 6, 18, 8, 11, 13))
n <- length(site)
d <- data.frame(site = site, arm = c("a", "b", "c")[site %% 3 + 1],
                visit = sample(c("v1", "v2", "v3"), n, TRUE, c(3, 2, 1)), x = round(rnorm(n, 5), 2))
u <- rnorm(12)
d$y <- round(0.4 * (d$arm == "b") + 0.5 * (d$visit == "v3") + 0.3 * d$x + u[site] + rnorm(n), 2)
d$count <- rpois(n, exp(0.5 + 0.4 * (d$arm == "b") + 0.5 * u[site]))
write.csv(d, "tests/data/unbalanced.csv", row.names = FALSE, quote = FALSE)

tight <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-10))
terms <- function(a) list(term = rownames(a), df = a$NumDF, den_df = a$DenDF, F = a$`F value`)
described <- function(m) {
  plain <- coef(summary(m))
  kr <- coef(summary(m, ddf = "Kenward-Roger"))
  list(loglik = as.numeric(logLik(m)), sigma = sigma(m), beta = plain[, 1], se = plain[, 2],
       df = plain[, 3], kr_se = kr[, 2], kr_df = kr[, 3], type3 = terms(anova(m)),
       type2 = terms(anova(m, type = 2)), kr_type3 = terms(anova(m, ddf = "Kenward-Roger")))
}
columns <- function(x) as.list(as.data.frame(summary(x, infer = TRUE)))

m <- lmer(y ~ arm * visit + x + (1 | site), d, control = tight)
sleep <- lmer(reaction ~ days + (days | subject), read.csv("models/data/sleepstudy.csv")[-(1:25) * 3, ],
              control = tight)
counts <- glmer(count ~ arm + visit + x + (1 | site), d, poisson, nAGQ = 25)
out <- list(
  versions = sapply(c("lme4", "lmerTest", "pbkrtest", "emmeans"), function(p) format(packageVersion(p)),
                    simplify = FALSE),
  unbalanced = described(m), sleep = described(sleep),
  means = columns(emmeans(m, "arm")), pairs = columns(pairs(emmeans(m, "arm"))),
  means_by = columns(emmeans(m, "visit", by = "arm", at = list(x = 4))),
  pairs_by = columns(pairs(emmeans(m, "visit", by = "arm"))),
  against = columns(contrast(emmeans(m, "arm"), "trt.vs.ctrl", ref = 2, adjust = "sidak")),
  rates = columns(emmeans(counts, "arm", type = "response")),
  rate_pairs = columns(pairs(regrid(emmeans(counts, "arm"))))
)
write_json(out, "tests/data/restricted.json", digits = 8, auto_unbox = TRUE)
