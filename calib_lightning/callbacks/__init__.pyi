from .snapshots import SnapshotInterval as SnapshotInterval
from .snapshots import collector_state_key as collector_state_key
from .snapshots import count_snapshots as count_snapshots
from .snapshots import first_collection_epoch as first_collection_epoch
from .swag import SWAG as SWAG
from .swag import SWAGBM as SWAGBM
