from omni_core.sdk.noise_scope import NoiseScope, global_rng_state as global_state
