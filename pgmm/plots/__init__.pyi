from .study import coverage as coverage
from .study import recovery as recovery
