from . import models as models  # type: ignore[attr-defined]
from . import plots as plots
from . import precision as precision
from . import quadrature as quadrature
from . import study as study
from .comparison.compare import compare as compare
from .comparison.result import Comparison as Comparison
from .inference.bayes.marginalize import marginalize as marginalize
from .inference.bayes.posterior import log_evidence as log_evidence
from .inference.bayes.posterior import posterior as posterior
from .inference.bayes.recover import recover as recover
from .inference.describe import describe as describe
from .inference.fitted.fit import Fit as Fit
from .inference.fitted.fitting import fit as fit
from .inference.hypotheses.ratio import RatioTest as RatioTest
from .inference.hypotheses.ratio import likelihood_ratio as likelihood_ratio
from .inference.hypotheses.variance import VarianceTest as VarianceTest
from .inference.hypotheses.variance import variance_test as variance_test
from .inference.many.fits import Fits as Fits
from .inference.marginal import conditional as conditional
from .inference.marginal import log_marginal as log_marginal
from .integrators.advi import ADVI as ADVI
from .integrators.aghq import AGHQ as AGHQ
from .integrators.classical import Quadrature as Quadrature
from .integrators.collapsed import Collapsed as Collapsed
from .integrators.ghq import GHQ as GHQ
from .integrators.gva import GVA as GVA
from .integrators.laplace import Laplace as Laplace
from .integrators.nuts import NUTS as NUTS
from .integrators.quasi import MQL as MQL
from .integrators.quasi import PQL as PQL
from .loading import load as load
from .results.estimate import Estimate as Estimate
from .results.plan import Plan as Plan
from .structure.errors import StructureError as StructureError
from .study.many import fit_many as fit_many

__version__: str
