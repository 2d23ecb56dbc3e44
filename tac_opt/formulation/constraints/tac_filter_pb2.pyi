from google.protobuf import any_pb2 as _any_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TacFilters(_message.Message):
    __slots__ = ("tac_filters",)
    TAC_FILTERS_FIELD_NUMBER: _ClassVar[int]
    tac_filters: _containers.RepeatedCompositeFieldContainer[TacFilter]
    def __init__(self, tac_filters: _Optional[_Iterable[_Union[TacFilter, _Mapping]]] = ...) -> None: ...

class TacFilter(_message.Message):
    __slots__ = ("op_filter", "function_filter")
    OP_FILTER_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FILTER_FIELD_NUMBER: _ClassVar[int]
    op_filter: OpFilter
    function_filter: FunctionFilter
    def __init__(self, op_filter: _Optional[_Union[OpFilter, _Mapping]] = ..., function_filter: _Optional[_Union[FunctionFilter, _Mapping]] = ...) -> None: ...

class FunctionFilter(_message.Message):
    __slots__ = ("function_name_pattern", "filter_type")
    class FunctionFilterType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        SKIP_TARGET_ANNOTATION: _ClassVar[FunctionFilter.FunctionFilterType]
        INCLUDE_TARGET_ANNOTATION: _ClassVar[FunctionFilter.FunctionFilterType]
    SKIP_TARGET_ANNOTATION: FunctionFilter.FunctionFilterType
    INCLUDE_TARGET_ANNOTATION: FunctionFilter.FunctionFilterType
    FUNCTION_NAME_PATTERN_FIELD_NUMBER: _ClassVar[int]
    FILTER_TYPE_FIELD_NUMBER: _ClassVar[int]
    function_name_pattern: str
    filter_type: FunctionFilter.FunctionFilterType
    def __init__(self, function_name_pattern: _Optional[str] = ..., filter_type: _Optional[_Union[FunctionFilter.FunctionFilterType, str]] = ...) -> None: ...

class OpFilter(_message.Message):
    __slots__ = ("op_name_pattern", "match_type", "device_type", "tag", "custom_options")
    class MatchType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        MATCH: _ClassVar[OpFilter.MatchType]
        INVERT_MATCH: _ClassVar[OpFilter.MatchType]
    MATCH: OpFilter.MatchType
    INVERT_MATCH: OpFilter.MatchType
    class DeviceType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CPU: _ClassVar[OpFilter.DeviceType]
        OTHER: _ClassVar[OpFilter.DeviceType]
    CPU: OpFilter.DeviceType
    OTHER: OpFilter.DeviceType
    OP_NAME_PATTERN_FIELD_NUMBER: _ClassVar[int]
    MATCH_TYPE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_TYPE_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    CUSTOM_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    op_name_pattern: str
    match_type: OpFilter.MatchType
    device_type: OpFilter.DeviceType
    tag: str
    custom_options: _any_pb2.Any
    def __init__(self, op_name_pattern: _Optional[str] = ..., match_type: _Optional[_Union[OpFilter.MatchType, str]] = ..., device_type: _Optional[_Union[OpFilter.DeviceType, str]] = ..., tag: _Optional[str] = ..., custom_options: _Optional[_Union[_any_pb2.Any, _Mapping]] = ...) -> None: ...
