"""Caffe2's protobuf messages. They are built on first use, so that the rest works without protobuf."""

from __future__ import annotations

from functools import cache
from typing import Any

from adapter.plugins import load_framework

# Each field is "name number type". After the type, * is repeated and + is repeated and packed; then comes any default.
_MESSAGES = {
    "NetDef": """name 1 string, op 2 OperatorDef*, type 3 string, num_workers 4 int32, device_option 5 DeviceOption,
        arg 6 Argument*, external_input 7 string*, external_output 8 string*, partition_info 9 PartitionInfo*""",
    "OperatorDef": """input 1 string*, output 2 string*, name 3 string, type 4 string, arg 5 Argument*,
        device_option 6 DeviceOption, engine 7 string, control_input 8 string*, is_gradient_op 9 bool,
        debug_info 10 string, domain 11 string, op_version 12 int64""",
    "Argument": """name 1 string, f 2 float, i 3 int64, s 4 bytes, floats 5 float*, ints 6 int64*, strings 7 bytes*,
        n 8 NetDef, nets 9 NetDef*, t 10 TensorProto, tensors 11 TensorProto*, qtensors 12 QTensorProto*""",
    "DeviceOption": """device_type 1 int32, device_id 2 int32, random_seed 3 uint32, node_name 4 string,
        numa_node_id 5 int32, extra_info 6 string*""",
    "PartitionInfo": "name 1 string, device_id 2 int32*, extra_info 3 string, backend_options 4 BackendOptions*",
    "BackendOptions": "backend_name 1 string, option 2 MapFieldEntry*",
    "MapFieldEntry": "key 1 string, val 2 string",
    "BlobProto": """name 1 string, type 2 string, tensor 3 TensorProto, content 4 bytes, qtensor 5 QTensorProto,
        content_num_chunks 6 int32, content_chunk_id 7 int32""",
    "TensorProto": """dims 1 int64*, data_type 2 DataType FLOAT, float_data 3 float+, int32_data 4 int32+,
        byte_data 5 bytes, string_data 6 bytes*, name 7 string, device_detail 8 DeviceOption, double_data 9 double+,
        int64_data 10 int64+, segment 11 Segment, raw_data 13 bytes, data_format 15 uint32""",
    "Segment": "begin 1 int64, end 2 int64",
    "QTensorProto": """dims 1 int64*, precision 2 int32, scale 3 double, bias 4 double, is_signed 5 bool, data 6 int32+,
        name 7 string, data_type 8 DataType INT32, scales 9 double*, biases 10 double*, axis 11 int32,
        is_multiparam 12 bool""",
}
DATA_TYPES = {
    **{"UNDEFINED": 0, "FLOAT": 1, "INT32": 2, "BYTE": 3, "STRING": 4, "BOOL": 5, "UINT8": 6, "INT8": 7},
    **{"UINT16": 8, "INT16": 9, "INT64": 10, "FLOAT16": 12, "DOUBLE": 13},
}


def protobuf(module: str) -> Any:
    return load_framework(f"google.protobuf.{module}", "'dnn-adapter[caffe2]'")


@cache
def _pool() -> Any:
    """A pool of our own, so that a program may also load Caffe2's generated module."""
    descriptors = protobuf("descriptor_pb2")
    kinds = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="caffe2.proto", package="caffe2", syntax="proto2")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field_name, number, spelling, *default in map(str.split, fields.split(",")):
            kind = spelling.rstrip("*+")
            label = kinds.LABEL_OPTIONAL if kind == spelling else kinds.LABEL_REPEATED
            field = described.field.add(name=field_name, number=int(number), label=label)
            if kind == "DataType":
                field.type, field.type_name = kinds.TYPE_ENUM, ".caffe2.TensorProto.DataType"
                field.default_value = default[0]
            elif kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".caffe2.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
            if spelling.endswith("+"):
                field.options.packed = True
        if name == "TensorProto":
            values = [{"name": key, "number": code} for key, code in DATA_TYPES.items()]
            described.enum_type.add(name="DataType", value=values)
    pool = protobuf("descriptor_pool").DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


@cache
def message(name: str) -> Any:
    """The class of a message, such as "NetDef"."""
    return protobuf("message_factory").GetMessageClass(_pool().FindMessageTypeByName(f"caffe2.{name}"))


def is_message(obj: object, name: str) -> bool:
    """Whether it is this message, from this module or from one that Caffe2 generated."""
    return not isinstance(obj, type) and getattr(getattr(obj, "DESCRIPTOR", None), "name", None) == name
