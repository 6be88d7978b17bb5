from .audio import read_samples as read_samples
from .audio_files import (
    AudioEncoder as AudioEncoder,
    audio_media_type as audio_media_type,
    encode_audio as encode_audio,
)
from .audio_formats import AudioFormat as AudioFormat, audio_format_of as audio_format_of
from .data_urls import media_suffixes as media_suffixes, read_data_url as read_data_url, read_file as read_file
from .input_files import (
    InputFile as InputFile,
    input_file as input_file,
    piped_text as piped_text,
    read_text_file as read_text_file,
)
from .input_formats import Line as Line
from .output_files import (
    OutputGuard as OutputGuard,
    check_writable as check_writable,
    streamed_file as streamed_file,
    write_text_file as write_text_file,
    written_aside as written_aside,
)
from .pictures import (
    decode_picture as decode_picture,
    open_picture_header as open_picture_header,
    refusing_bad_picture as refusing_bad_picture,
    without_alpha as without_alpha,
)
from .reports import render_report as render_report, shareable_fast_paths as shareable_fast_paths
from .result_records import provenance as provenance, reply_record as reply_record, request_hash as request_hash
from .transcripts import (
    TranscriptFormat as TranscriptFormat,
    format_transcript as format_transcript,
    needs_timestamps as needs_timestamps,
)
from .video import require_mp4_writer as require_mp4_writer, write_mp4 as write_mp4
