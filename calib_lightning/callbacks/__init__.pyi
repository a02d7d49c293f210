from .swag import SWAG as SWAG
from .swag import SWAGBM as SWAGBM
from .swag import Interval as Interval
from .swag import count_snapshots as count_snapshots
from .swag import first_epoch as first_epoch
