"""The core's own tests, with a client in the place of the scheduler."""

import importlib
import inspect
import re
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("scheduler", "graphs", "flows")]

# What only a scheduler in this process has: mapped memory, streams, settings, and the caller's own functions.
LOCAL = re.compile(
    r"\b(?:held|all_held|warm|pair|narrow|Scheduler|flag|pinned|checkbits|memory_used|stream|stats|capfd|cupy|torch"
    r"|lambda|fail|FAILURES|triple|host|data_ready|result_ready|resident\.inputs|\w*device_address|monkeypatch|_found)\b"
)


def borrowed(name, *but):
    members = {}
    for key, member in vars(importlib.import_module(name)).items():
        if key.startswith("test_") and key not in but and not LOCAL.search(inspect.getsource(member)):
            members[key] = staticmethod(member)
        elif fixture := getattr(member, "_fixture_function_marker", None):
            members[key] = fixture(staticmethod(member.__wrapped__))
    return type(name, (), members)


TestArguments = borrowed("test_arguments")
TestArgumentErrors = borrowed(
    "test_argument_errors", "test_an_out_that_can_never_fit", "test_a_wrong_number_of_arguments"
)
TestArgumentValues = borrowed("test_argument_values")
TestArgumentLaunches = borrowed("test_argument_launches")
TestArgumentBorrowing = borrowed("test_argument_borrowing")
TestRefills = borrowed("test_refills")
TestFailures = borrowed("test_failures")
TestData = borrowed("test_data")
TestMap = borrowed(
    "test_map", "test_lengths_that_turn_out_to_differ_are_refused", "test_an_error_of_the_iterable_is_raised"
)
TestOrder = borrowed("test_order", "test_jobs_after_one_future_add_one_callback_to_it")
TestCancel = borrowed("test_cancel")
TestReplay = borrowed("test_replay", "test_cancelled_while_running_its_effects_stand", "test_a_timeout_ends_the_await")
TestResident = borrowed(
    "test_resident",
    "test_a_cancelled_step_never_hands_its_result_to_another",
    "test_tear_down_during_an_iteration",
    "test_its_lifetime_needs_no_turn_of_the_loop",
    "test_tear_down_does_not_wait_for_its_lifetime",
)
TestFlowTasks = borrowed("test_flow_tasks")
TestFlowFailures = borrowed("test_flow_failures")
TestFlowIsolation = borrowed("test_flow_isolation")
TestFlowLoops = borrowed("test_flow_loops", "test_the_kernel_that_moves_rows_compiles_for_a_gpu")
TestFlowEpochs = borrowed("test_flow_epochs")
TestFlowModel = borrowed("test_flow_model")
TestFlowResources = borrowed("test_flow_resources")
