from omni_core.sdk.hub import hub_revision, model_file
