from .distribution import StructuredNormal as StructuredNormal
from .innovations import Innovations as Innovations
from .innovations import Regressions as Regressions
from .penalties import Covariance as Covariance
from .penalties import Penalties as Penalties
