"""`nccl`: collectives, sends and receives. A call only enqueues work, so its time is not the transfer's."""

from attachd.probes.declare import Hook, Int, Parameter, Pointer, Probe, Sequence, Skip, Value, exporting, is_linked_in

# By ncclDataType_t.
TYPE_SIZES = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)

ELEMENTS = ((Value("count", "bytes"),), (Value("datatype", "bytes", source_size=4, size=1, table=TYPE_SIZES),))
COMMUNICATOR, STREAM, ROOT, PEER = Pointer("communicator"), Pointer("stream"), Int("root"), Int("peer")
OPERATION = Int("operation", size=1)
NOTE = "enqueue time"


def collective(symbol: str, *particulars: Parameter, buffers: int = 2) -> list[Hook]:
    parameters = (*[Skip] * buffers, *ELEMENTS, *particulars, COMMUNICATOR + Sequence(), STREAM)
    return [Hook(symbol, *parameters, note=NOTE), Hook(f"{symbol}Config", *parameters, Skip, note=NOTE)]


PROBE = Probe(
    "nccl",
    "libnccl.so",
    exporting("pncclAllReduce"),
    "nccl",
    (
        *collective("ncclAllReduce", OPERATION),
        *collective("ncclReduce", OPERATION, ROOT),
        *collective("ncclReduceScatter", OPERATION),
        *collective("ncclAllGather"),
        *collective("ncclAlltoAll"),
        *collective("ncclBroadcast", ROOT),
        *collective("ncclBcast", ROOT, buffers=1),
        *collective("ncclGather", ROOT),
        *collective("ncclScatter", ROOT),
        Hook("ncclSend", Skip, *ELEMENTS, PEER, COMMUNICATOR, STREAM, note=NOTE),
        Hook("ncclRecv", Skip, *ELEMENTS, PEER, COMMUNICATOR, STREAM, note=NOTE),
        Hook("ncclGroupStart"),
        Hook("ncclGroupEnd", note=NOTE),
    ),
    records_internal_calls=is_linked_in("libnccl"),
)
