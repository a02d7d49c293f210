from .swag import SWAG as SWAG
from .swag import SWAGBM as SWAGBM
from .swag import SnapshotInterval as SnapshotInterval
from .swag import count_snapshots as count_snapshots
from .swag import first_collection_epoch as first_collection_epoch
