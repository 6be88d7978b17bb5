from omni_core.sdk.tokenizing import prefix_over_limit as enough_of
