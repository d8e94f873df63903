"""Whether two models that answer side by side each show the speed that they have alone."""

import argparse
from statistics import median

from measure import Target, judge_targets

from quantui.engine.pool import ModelPool
from quantui.engine.reply import Sampling
from quantui.jobs.chat import ChatOptions, ChatService
from quantui.jobs.conversation import ChatModel

PROMPT = "Tell a long story about a lighthouse keeper."


def speeds(service: ChatService, models: list[str], tokens: int) -> list[float]:
    setup = ChatOptions([*map(ChatModel, models)], sampling=Sampling(max_tokens=tokens, temperature=0))
    run = service.ask([], PROMPT, setup)
    run.finished.wait()
    answers = run.turns[0].answers.values()
    if not all(answer.speed for answer in answers):
        raise SystemExit(f"A model gave too short a reply to time: {[answer.error for answer in answers]}")
    return [answer.speed for answer in answers if answer.speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2, metavar="MODEL")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    shared, own = ChatService(ModelPool()), {model: ChatService(ModelPool()) for model in options.models}
    for model, service in own.items():
        service.prepare(ChatOptions([ChatModel(model)]))
    beside, alone = [], []
    for _ in range(options.rounds):
        beside.append(speeds(shared, options.models, options.tokens))
        alone.append([speeds(service, [model], options.tokens)[0] for model, service in own.items()])
    targets = []
    for side, model in enumerate(options.models):
        together, apart = (median(each[side] for each in rounds) for rounds in (beside, alone))
        print(f"{model}: {together:.1f} tokens/s side by side, {apart:.1f} alone")
        targets.append(Target(f"{model}, side by side over alone", together / apart, 0.9, 1.1))
    judge_targets(targets)


if __name__ == "__main__":
    main()
