from .study import coverage as coverage
from .study import recovery as recovery
from .errors import clusters as clusters
from .errors import cost as cost
from .errors import nodes as nodes
from .estimates import effects as effects
from .estimates import parameters as parameters
from .page import report as report
