"""The limits on input. docs/data.md lists them, and each is well above what real data needs."""

MAX_RECORD = 64 << 20  # Characters in a line, a document or a JSON value. The longest books are a quarter of this.
MAX_FIELDS = 10_000  # Columns of a table, or different keys in the records of a labelled file.
MAX_EXPANSION = 512 << 20  # Bytes that the first MiB of a compressed file may expand to.
CONVERSION_BYTES = 1 << 30  # Memory for converting one HTML, Markdown, PDF or Word file.
CONVERSION_SECONDS = (8, 20, 120)  # Its processor time: at least, more for each MiB of the file, and at most.
MAX_CLASSES = 10_000  # Different labels of a classifier or a tagger.
MAX_LABEL = 1000  # Characters in a label.
MAX_YAML_BYTES = 4 << 20
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 32
