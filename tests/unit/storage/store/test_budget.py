from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.storage.store.budget import Demand, divide, least_bytes, most_bytes


@st.composite
def demands(draw):
    experts, adapts = draw(st.integers(1, 64)), draw(st.booleans())
    layers = st.tuples(st.integers(1, 5), st.integers(1, experts), st.booleans())
    top_k = draw(st.integers(1, 8))
    return [
        Demand(size, top_k, on_cpu, experts if adapts else on_cpu, is_even)
        for size, on_cpu, is_even in draw(st.lists(layers, min_size=1, max_size=6))
    ]


@given(demands(), st.floats(0, 1.1))
def test_slots_stay_within_the_budget_and_leave_less_than_an_expert_of_it(layers, share):
    least, most, largest = least_bytes(layers), most_bytes(layers), max(each.slot_bytes for each in layers)
    slots = divide(budget := int(least + share * (most - least)), layers)
    used = (
        sum(count * each.slot_bytes for count, each in zip(slots.by_layer, layers, strict=True)) + slots.ring * largest
    )
    assert min(budget, most) - largest < used <= budget
    assert all(1 <= count <= each.most for count, each in zip(slots.by_layer, layers, strict=True))
    assert (slots.ring == 0) == (budget >= most)


def test_the_gpus_experts_get_slots_only_once_all_others_have_them():
    slots = divide(150, [Demand(1, 2, 20, 100), Demand(1, 2, 100, 100)])
    assert (slots.by_layer, slots.ring) == ([43, 100], 7)


def test_layers_with_no_hot_experts_are_kept_whole_unless_they_would_take_most():
    layers = [Demand(1, 6, 256, 256, index < 3) for index in range(43)]
    assert divide(4000, layers).by_layer[2:4] == [256, 77]
    assert len(set(divide(1000, layers).by_layer[:4])) == 1
