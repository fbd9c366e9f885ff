from benchmarks.logs import ServerLogs, evaluated_by_task
from benchmarks.support import models, serving


def task(number, length, batches, held):
    lines = [
        f"new prompt, n_ctx_slot = 4096, n_keep = 0, task.n_tokens = {length}",
        *(f"cached n_tokens = {start}, memory_seq_rm [{start}, end)" for start in batches),
        f"stop processing: n_tokens = {held}, truncated = 0",
    ]
    return "".join(f"0.00.210.507 I slot update_slots: id  3 | task {number} | {line}\n" for line in lines)


def test_reused_and_generated_tokens_are_not_work():
    assert evaluated_by_task(task(7, 3000, [100, 2148], held=3050)) == {7: 2900}


def test_a_cancelled_prefill_counts_as_far_as_it_got():
    assert evaluated_by_task(task(7, 3900, [100], held=2148)) == {7: 2048}


def test_a_real_log_agrees_with_the_timings_and_leaves_out_start_up(tmp_path):
    logs = ServerLogs(tmp_path)
    with serving.Bare(tmp_path, models.one_layer_model(), "--threads", 1, binary=logs.binary) as server:
        server.ok("/completion", {"prompt": "a probe " * 10, "n_predict": 1})
        logs.skip_start_up()
        answers = [server.ok("/completion", {"prompt": "word " * count, "n_predict": 3}) for count in (50, 80)]
    assert answers[1]["timings"]["cache_n"] > 0
    assert logs.work() == [sum(answer["timings"]["prompt_n"] for answer in answers)]
