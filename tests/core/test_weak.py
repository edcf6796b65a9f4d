import sys

from tensorvitals.core.utils.weak import WeakKeyDict, WeakSet, WeakValueDict


class Item:
    def __eq__(self, other):
        return True  # the containers go by identity


def test_entries_last_as_long_as_their_objects_and_go_without_python_code():
    by_key = WeakKeyDict()
    by_value = WeakValueDict()
    members = WeakSet()
    items = [Item(), Item()]
    for number in range(2):
        by_key[items[number]] = number
        by_value[number] = items[number]
        members.add(items[number])
    assert Item() not in members
    assert by_key.get(Item()) is None

    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    del items[0]
    sys.setprofile(None)

    assert "call" not in events
    assert by_key.values() == [1]
    assert (len(by_value), 0 in by_value) == (1, False)
    assert list(map(id, members)) == [id(items[0])]


def test_a_replaced_value_does_not_remove_its_successor_when_it_dies():
    table = WeakValueDict()
    old = Item()
    new = Item()
    table["key"] = old
    table["key"] = new
    del old
    assert table.pop("key") is new
    assert table.pop("key") is None
