"""Show a picture, or hold it back until the cell that draws it is known to have worked."""

from typing import Any

from IPython import get_ipython
from IPython.display import display

_holding: list["HeldPictures"] = []


class HeldPictures:
    """Until `release`, each picture gets only an empty place among the cell's outputs."""

    def __init__(self) -> None:
        self.places: list[tuple[Any, object]] = []
        _holding.append(self)

    def release(self, show: bool) -> None:
        _holding.remove(self)
        for place, picture in self.places if show else ():
            place.update(picture)


def show_picture(picture: object) -> None:
    if _holding and get_ipython():
        place = display({"text/plain": ""}, raw=True, display_id=True)
        _holding[-1].places.append((place, picture))
    else:
        display(picture)
