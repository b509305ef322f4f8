"""The fourth stage: a loop that advances to the next point where the host is needed.

It knows nothing of padding.
"""

from abreast.training.run._callback import Epoch
from abreast.training.run._evaluation import Predictions, score
from abreast.training.run._history import History, lengths_in
from abreast.training.run._loop import Watch, run_until
from abreast.training.run._members import members_of
from abreast.training.run._scores import measure, predictions_of, try_metrics
from abreast.training.run._snapshots import Snapshots, snapshots_of
from abreast.training.run._trainer import Build, Trainer
