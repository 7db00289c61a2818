from localmla.formats.format import Format
from localmla.formats.matrix import Matrix


class Expanded:
    """A source's weights, as plain float32."""

    mtp_layers = range(0)

    def __init__(self, source):
        self.architecture, self.vector = source.architecture, source.vector
        self.table_shards = lambda: source.table_shards()
        self.format = lambda _: Format("float32")
        self.matrix = lambda entry: Matrix.plain(source.matrix(entry).expand())
