from omni_core.sdk.media import without_alpha, write_mp4
