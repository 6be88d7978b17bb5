from omni_core.sdk.input_files import InputFile, input_file
