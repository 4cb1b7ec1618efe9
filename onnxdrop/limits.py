"""The limits on users' files. None bounds the number of rows of a format that streams."""

LINE_CHARACTERS = 1 << 26
TEXT_CHARACTERS = 1 << 20
COLUMNS = 1 << 20
JSON_BYTES = 1 << 28
ROW_BYTES = 1 << 32
IMAGE_PIXELS = 170_000_000
IMAGE_SIDE = 1 << 14
# An integer is usually an index, which the model turns into kilobytes. So a batch holds at most so many.
BATCH_TOKENS = 4096
