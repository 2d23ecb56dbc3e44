"""The ranges of the numbers in profiles and cost files."""

from typing import Annotated

from msgspec import Meta

MAX_PRICE = 1e18

Price = Annotated[float, Meta(ge=0, le=MAX_PRICE)]
Ratio = Annotated[float, Meta(ge=1 / MAX_PRICE, le=MAX_PRICE)]
Count = Annotated[int, Meta(ge=0, le=2**60)]
