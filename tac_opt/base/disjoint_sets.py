"""Union-find."""

from typing import TypeVar

Item = TypeVar("Item")


class DisjointSets(dict[Item, Item]):
    """Maps each item to its parent. An item that was never joined is a set of its own."""

    def root(self, item: Item) -> Item:
        while (parent := self.get(item, item)) != item:
            self[item] = self.get(parent, parent)
            item = parent
        return item

    def join(self, item: Item, other: Item) -> None:
        self[self.root(item)] = self.root(other)
