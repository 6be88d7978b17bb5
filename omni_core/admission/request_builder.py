"""Makes a validated request from one input of a call."""

from collections.abc import Mapping

from omni_core.errors import InvalidRequestError
from omni_core.request import Request
from omni_core.runner import Preparer


class RequestBuilder:
    """Makes the requests of one call, whose inputs are each a request, a dict of its fields, or a text.

    Validation copies lists and dicts. One that several inputs share is validated once, and the requests share the copy.
    """

    def __init__(self, preparer: Preparer, shared_fields: Mapping[str, object]) -> None:
        self._preparer = preparer
        self._request_type: type[Request] = preparer.request_type
        self._shared_fields = shared_fields
        self._last_fields: dict[str, object] = {}  # of the last input that was valid
        self._last_request: Request | None = None
        # A request type that checks one field against another must see them all.
        validators = self._request_type.__pydantic_decorators__
        self._checks_across_fields = bool(validators.model_validators or validators.field_validators)

    def build(self, item: object) -> Request:
        """Return the request for an input, whose own fields override the shared ones, or raise."""
        if isinstance(item, str):
            item = self._preparer.from_text(item)
        if isinstance(item, self._request_type):
            if not self._shared_fields:
                return item
            item = {name: getattr(item, name) for name in item.model_fields_set}
        if not isinstance(item, Mapping):
            raise InvalidRequestError(f"this model takes {self._request_type.__name__}, not {type(item).__name__}")

        fields = {**self._shared_fields, **item}
        reused = self._validated_before(fields)
        to_validate = {name: value for name, value in fields.items() if name not in reused or self._must_see(name)}
        request = self._request_type(**to_validate)
        if reused:
            request = request.model_copy(update=reused)
        self._last_fields = fields
        self._last_request = request
        return request

    def unvalidated_fields(self, item: object) -> Mapping[str, object]:
        """The fields that an input gives, or none if it is of no known form."""
        if isinstance(item, str):
            item = self._preparer.from_text(item)
        if isinstance(item, self._request_type):
            item = {name: getattr(item, name) for name in item.model_fields_set}
        return {**self._shared_fields, **item} if isinstance(item, Mapping) else {}

    def _must_see(self, name: str) -> bool:
        """Whether validation needs a field even though its value is known to be valid."""
        return self._checks_across_fields or self._request_type.model_fields[name].is_required()

    def _validated_before(self, fields: dict[str, object]) -> dict[str, object]:
        """The validated values of the lists and dicts that the last input had too."""
        reused = {}
        for name, value in fields.items():
            is_same = isinstance(value, list | tuple | dict) and value is self._last_fields.get(name)
            if is_same and name in self._request_type.model_fields:
                reused[name] = getattr(self._last_request, name)
        return reused
