"""The default mode beside the peers, with their speculation off and on, and beside `eager` and `replay`."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from command_line import add_model, add_threads, new_parser
from contenders import Decoded, Decorated, Question, Work
from inputs import QUESTIONS, TEXT, TRIAL_QUESTIONS
from lineup import PEERS, drafting_settings_of, peer_of, settings_of
from tables import print_table, ratio
from timing import let_threads_settle, order_in_round, time_interleaved
from transformers import AutoModelForCausalLM, AutoTokenizer
from worker import Recipe, Worker, close_all

import graphswitch as gs
from graphswitch.core.drafts.self_drafter import SelfDrafter
from graphswitch.models.borrowing import load

OURS = "graphswitch"
_TEMPERATURES = {"greedy": 0.0, "sampled at 0.7": 0.7}
_PLAIN_TOKENS = 24  # without drafts the text does not matter, and a shorter context only helps
_TRIAL_TOKENS = 32
_MIN_SHARE_OF_BEST = 0.8  # a peer that is slower than this in its trials goes no further
Ask = Callable[[Worker, Question], Decoded]


def main() -> None:
    parts = plain_peers, drafting_peers, other_work, copy
    parser = new_parser(__doc__)
    add_model(parser)
    add_threads(parser)
    parser.add_argument("--only", nargs="+", choices=[part.__name__ for part in parts])
    parser.add_argument("--new-tokens", type=int, default=192, help="the most in an answer")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--settings", nargs="+", default=[""], metavar="TEXT", help="only peers' settings with one")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    for part in parts:
        if options.only is None or part.__name__ in options.only:
            part(options)


def plain_peers(options: argparse.Namespace) -> None:
    def ask(worker: Worker, question: Question) -> Decoded:
        times = worker.run(Work(question.prompt, _PLAIN_TOKENS))
        return Decoded(_PLAIN_TOKENS - 1, times[-1] - times[0])

    _compare(options, [settings_of(peer, options.model, options.threads, None) for peer in options.peers], ask)


def drafting_peers(options: argparse.Namespace) -> None:
    _compare(options, [drafting_settings_of(peer, options.model, options.threads) for peer in options.peers], _answer)


def other_work(options: argparse.Namespace) -> None:
    """Whole calls, where drafts can gain little."""
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(options.model)(TEXT * 3, verbose=False)["input_ids"]
    [question] = _prompts(options.model, TRIAL_QUESTIONS[:1])
    calls: dict[str, tuple[Work, dict[str, Any]]] = {
        "2 tokens": (Work(ids[:16], 2), {}),
        "a question, 48 tokens": (Work(question, 48), {}),
        "batch 4": (Work(ids[:16], 32, rows=4), {}),
        "batch 16": (Work(ids[:16], 32, rows=16), {}),
        "after 4,096 cached tokens": (Work(ids[:2048][::-1] + sorted(ids[:2048]) + question, 32), {}),
        "sampled at 5": (Work(ids[:16], 48), {"do_sample": True, "temperature": 5.0, "top_k": 0}),
    }

    def call(mode: str, work: Work, settings: dict[str, Any]) -> None:
        prompts = torch.tensor(work.prompts)
        settings = settings | {"attention_mask": torch.ones_like(prompts), "eos_token_id": None}
        with gs.mode(mode, strict=True):
            model.generate(prompts, max_new_tokens=work.new_tokens, **settings)

    rows = [[options.model, "`auto` over the better of `eager` and `replay`"]]
    for label, (work, settings) in calls.items():
        runs = {mode: partial(call, mode, work, settings) for mode in ("auto", "eager", "replay")}
        rounds = options.rounds * (10 if work.new_tokens == 2 else 1)
        ours, *others = time_interleaved(runs, rounds, warm_up=1).values()
        rows.append([label, ratio(min(others, key=median), ours)])
    print_table(rows)


def copy(options: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    for weight in model.parameters():
        weight.sum()  # which reads it from its file
    drafter, loaded = SelfDrafter(), load(model)
    start = time.perf_counter()
    with torch.no_grad():
        drafter.make_copy(loaded)
    seconds, weights = time.perf_counter() - start, model.num_parameters()
    print(f"The copy takes {seconds / weights * 1e9:.2f} s for each billion weights, ", end="")
    print(f"and {drafter.copy.nbytes / (2 * weights):.3f} of their memory.\n")


def _compare(options: argparse.Namespace, peers: list[dict[str, Recipe]], ask_peer: Ask) -> None:
    """Each contender gets each question once. Ours starts cold, so its time includes making the copy."""
    trials = [
        Question(prompt, _TRIAL_TOKENS, temperature, seed=0)
        for prompt, temperature in zip(_prompts(options.model, TRIAL_QUESTIONS), _TEMPERATURES.values(), strict=True)
    ]
    recipes = {name: peer[name] for peer in peers for name in peer if any(text in name for text in options.settings)}
    texts = [text for texts in zip(*QUESTIONS.values(), strict=True) for text in texts]
    workers = {name: recipes[name].start() for name in _fastest_settings(recipes, trials, ask_peer)}
    for worker in workers.values():
        ask_peer(worker, trials[0])
    rows = [[f"{options.model}, tokens/s", OURS, *map(peer_of, workers), "over the fastest peer"]]
    for label, temperature in _TEMPERATURES.items():
        answers: dict[str, list[Decoded]] = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            ours = Worker(partial(Decorated, options.model, options.threads, Path(folder)))
            for number, prompt in enumerate(_prompts(options.model, texts)):
                question = Question(prompt, options.new_tokens, temperature, seed=number)
                for name in order_in_round([OURS, *workers], number):
                    let_threads_settle()
                    answers[name].append(_answer(ours, question) if name == OURS else ask_peer(workers[name], question))
            ours.close()
        rates = [_rate(answers[name]) for name in (OURS, *workers)]
        rows.append([label, *(f"{rate:.1f}" for rate in rates), f"{rates[0] / max(rates[1:]):.2f}"])
    close_all(workers.values())
    print(f"The fastest settings: {'; '.join(workers)}\n")
    print_table(rows)


def _fastest_settings(settings: Mapping[str, Recipe], trials: list[Question], ask: Ask) -> list[str]:
    """One for each peer that could win."""
    rates = {}
    for name, recipe in settings.items():
        worker = recipe.start()
        answers = [ask(worker, question) for question in (trials[0]._replace(max_new_tokens=4), *trials)]
        rates[name] = _rate(answers[1:])
        worker.close()
        print(f"{name}: {rates[name]:.1f} tokens/s in a trial", flush=True)
    fastest = {peer_of(name): name for name in sorted(rates, key=rates.__getitem__)}
    return [
        name for name in rates if name in fastest.values() and rates[name] >= _MIN_SHARE_OF_BEST * max(rates.values())
    ]


def _answer(worker: Worker, question: Question) -> Decoded:
    decoded: Decoded = worker.ask("answer", question)
    return decoded


def _rate(answers: list[Decoded]) -> float:
    return sum(answer.tokens for answer in answers) / (sum(answer.seconds for answer in answers) or 1)


def _prompts(model: str, texts: Iterable[str]) -> list[list[int]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    chats = ([{"role": "user", "content": text}] for text in texts)
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats]


if __name__ == "__main__":
    main()
