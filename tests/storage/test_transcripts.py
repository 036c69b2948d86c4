from drillyard.storage.transcripts import judged


def episode(scenario, total):
    turn = {"seat": "agent", "prompt": "Go.", "reasoning": "", "answer": "Done.", "valid": True}
    row = {"set": "heldout", "policy": "merged", "scenario": scenario, "parts": {}, "metrics": {}}
    return row | {"return": total, "ran_out_of": "turns", "turns": [turn]}


def rollout(scenario, total, **more):
    return episode(scenario, total) | {"set": "train", "policy": "model", "step": 1, "ran_out_of": None} | more


def test_a_group_of_wrong_answers_has_failed_beside_the_expert_or_the_tasks_full_marks():
    assert [played.failed for played in judged([rollout("a", 0.5, expert_return=0.75)] * 2)] == [True, True]
    returns = {"a": (0, 1), "b": (1, 0), "wrong": (0, 0), "right": (1, 1)}
    played = judged([rollout(name, total) for name, totals in returns.items() for total in totals])
    assert [episode.failed for episode in played] == [not episode.total for episode in played]


def test_where_each_scenario_has_its_own_best_return_only_the_group_counts():
    returns = {"a": (0, 5), "b": (1, 2), "c": (3, 4), "flat": (1, 1)}
    played = judged([rollout(name, total) for name, totals in returns.items() for total in totals])
    assert [episode.failed for episode in played] == [True, False] * 3 + [False, False]


def test_running_out_of_turns_is_no_failure_where_the_episode_earned_the_most():
    assert [played.failed for played in judged([episode("a", 2.0), episode("b", 0.5)])] == [False, True]
    assert [played.failed for played in judged([episode("a", 0.0)])] == [True]
