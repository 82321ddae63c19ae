from .api import train as train
from .api import train_many as train_many
from .api import tune as tune
from .datasets.dataset import Dataset as Dataset
from .errors import InputError as InputError
from .inspection.audit import audit as audit
from .inspection.gradient_check import check_gradient as check_gradient
from .inspection.influence import explain as explain
from .inspection.per_example import per_example as per_example
from .io.digits import load_digits as load_digits
from .io.reading import read as read
from .io.weights import load as load
from .kernels.vectorised import sigmoid as sigmoid
from .kernels.vectorised import sigmoid_gradient as sigmoid_gradient
from .model.importance import importance as importance
from .model.model import Model as Model
from .network import Network as Network
from .objective import Objective as Objective
from .training.options import Options as Options

__version__: str
