from layertap_engine.corpus.cells import (
    FEATURE_COLUMNS as FEATURE_COLUMNS,  # MOVED
    features_of as features_of,  # MOVED
    has_features as has_features,  # MOVED
    has_value as has_value,  # MOVED
    split_feature as split_feature,  # MOVED
    value_of as value_of,  # MOVED
)
