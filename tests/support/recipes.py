"""Writes training scripts from a seed, of the kinds that people write, some with one mistake.

`python -m tests.support.recipes SEED` prints one.
"""

import random
import sys
from dataclasses import dataclass
from textwrap import dedent, indent

STEPS_PER_EPOCH, EPOCHS = 4, 3
STEPS = STEPS_PER_EPOCH * EPOCHS

OPTIMIZERS = {
    "sgd": "optim.SGD({}, lr=0.1)",
    "momentum": "optim.SGD({}, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01)",
    "adam": "optim.Adam({}, lr=0.01, amsgrad=True, foreach=True)",
    "fused": "optim.AdamW({}, lr=0.01, fused=True)",
    "nadam": "optim.NAdam({}, lr=0.01)",
    "asgd": "optim.ASGD({}, lr=0.1, t0=2)",
    "rmsprop": "optim.RMSprop({}, lr=0.003, momentum=0.5, centered=True)",
    "adagrad": "optim.Adagrad({}, lr=0.05)",
    "adafactor": "optim.Adafactor({}, lr=0.02)",
    "master": "MasterWeights({}, lr=0.1)",
    "8bit": "torchao.optim.AdamW8bit({}, lr=0.01)",
    "4bit": "torchao.optim.Adam4bit({}, lr=0.01)",
    "fp8": "torchao.optim.AdamFp8({}, lr=0.01)",
}
TORCHAO = ("8bit", "4bit", "fp8")
# For a sparse embedding, and for the one square matrix.
SECOND_OPTIMIZERS = {
    "sparse-adam": "optim.SparseAdam(net.embed.parameters(), lr=0.02)",
    "sparse-momentum": "optim.SGD(net.embed.parameters(), lr=0.1, momentum=0.9)",
    "muon": "optim.Muon([net.body.weight], lr=0.02)",
}
# Each with the line that steps it.
SCHEDULERS = {
    "none": ("None", ""),
    "ours": (f"runtime.Schedule(optimizer, runtime.cosine({STEPS}, start=2), warmup=2)", ""),
    "cosine": (f"lr.CosineAnnealingLR(optimizer, {STEPS})", "scheduler.step()"),
    "restarts": ("lr.CosineAnnealingWarmRestarts(optimizer, 2, T_mult=2)", "scheduler.step()"),
    "lambda": (f"lr.LambdaLR(optimizer, lambda done: 1 - done / {STEPS})", "scheduler.step()"),
    "one-cycle": (f"lr.OneCycleLR(optimizer, 0.05, {STEPS + 1}, cycle_momentum=False)", "scheduler.step()"),
    "sequence": (
        "lr.SequentialLR(optimizer, [lr.LinearLR(optimizer, total_iters=3), lr.ExponentialLR(optimizer, 0.9)], [3])",
        "scheduler.step()",
    ),
    "epochs": ("lr.MultiStepLR(optimizer, [1, 2], 0.5)", "if step.ends_epoch: scheduler.step()"),
    "plateau": ("lr.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)", "scheduler.step(step.loss)"),
}
# What happens to the layer `late`: before job.wrap, and at the start of each step.
UNFREEZE = "net.late.requires_grad_(True)"
ADD = f"{UNFREEZE}; optimizer.add_param_group({{'params': net.late.parameters(), 'lr': 0.004}})"
FREEZINGS = {
    "none": ("", ""),
    "frozen": ("net.late.requires_grad_(False)", ""),
    "unfreeze": ("net.late.requires_grad_(False)", f"if step.index == AT: {UNFREEZE}"),
    "unfreeze-each-step": ("net.late.requires_grad_(False)", "net.late.requires_grad_(step.index >= AT)"),
    "freeze": ("", "if step.index == AT: net.late.requires_grad_(False); net.norm.eval(); net.drop.eval()"),
    "toggle": ("net.late.requires_grad_(False)", "net.late.requires_grad_(step.index % 3 == AT % 3)"),
    "add-group": ("net.late.requires_grad_(False)", f"if step.index == AT: {ADD}"),
    "add-group-once": (
        "net.late.requires_grad_(False); added = False",
        f"if step.index >= AT and not added: added = True; {ADD}",
    ),
}
# Before the micro-batches, and after them.
STEP_ALL = "[each.step() for each in optimizers]"
UPDATES = {
    "update": ("", "step.update(*optimizers)"),
    "clip": ("", "step.update(*optimizers, clip=0.5)"),
    "clear-first": ("model.zero_grad()", STEP_ALL),
    "keep-zeros": ("", f"{STEP_ALL}; model.zero_grad(set_to_none=False)"),
    "every-other": ("", "if step.index % 2: step.update(*optimizers)"),
}
AVERAGES = {
    "none": ("None", ""),
    "ema": ("swa.AveragedModel(net, multi_avg_fn=swa.get_ema_multi_avg_fn(0.8))", "average.update_parameters(net)"),
    "swa": ("swa.AveragedModel(net, use_buffers=False)", "if step.ends_epoch: average.update_parameters(net)"),
    "shadow": ("Shadow(net)", "average.update(net)"),
}
# What must be said of each mistake, whether it may only be a warning, and the step by which it must be said.
FLAWS = {
    "opaque-moments": ("optimizer/state/0/moment is a Halved", False, lambda at: 2),
    "object-in-optimizer": ("optimizer/state/0/clock is a object", False, lambda at: 2),
    "calls-the-inner-model": ("differs between the ranks", False, lambda at: 2),
    "wrong-bit": ("body.weight differs between the ranks", False, lambda at: at + 3),
    "unwrapped-parameter": ("temperature", False, lambda at: 2),
    "optimizer-left-out": ("`optimizer`", True, lambda at: 1),
    "scheduler-left-out": ("`scheduler`", True, lambda at: 1),
    "best-left-out": ("`best`", True, lambda at: 1),
    "average-left-out": ("`average`", True, lambda at: 4),
    "reference-loaded-once": ("`reference`", True, lambda at: STEPS),
    "reference-made-late": ("`reference`", True, lambda at: 4),
}

LIBRARY = """
import copy, hashlib, sys
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lr, swa_utils as swa
from launcher import runtime


class Sentences:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return (index + torch.arange(2 + index % 7) * 5 + torch.randint(2, ())) % 64


def pad(sentences):
    return nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=-1)


class Net(nn.Module):
    def __init__(self, sparse, tied, norm):
        super().__init__()
        self.body, self.late, self.head, self.rare = (nn.Linear(64, 64) for _ in range(4))
        self.embed, self.norm, self.drop = nn.Embedding(64, 64, sparse=sparse), norm(64), nn.Dropout(0.2)
        if tied:
            self.head.weight = self.embed.weight
            nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.norm(self.body(self.embed(tokens.clamp(min=0).flatten()))).tanh()
        if RARE and tokens[0, 0] % 5 == 0:
            hidden = hidden + self.rare(hidden)
        return self.head(self.drop(hidden + self.late(hidden)))


class MasterWeights(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def remember(self, state, parameter):
        state["kind"], state["master"] = "exact", parameter.float().clone()
        state["moment"] = torch.zeros_like(state["master"])

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[parameter]):
                    self.remember(state, parameter)
                assert state["kind"] == "exact"
                state["moment"].copy_(state["moment"] * 0.9 + parameter.grad)
                parameter.copy_(state["master"].sub_(state["moment"] * group["lr"]))


class Shadow:
    def __init__(self, net):
        self.weights, self.count = [each.detach().clone() for each in net.parameters()], 0

    def update(self, net):
        self.count += 1
        for mine, theirs in zip(self.weights, net.parameters()):
            mine.lerp_(theirs.detach(), 1 / self.count)

    def state_dict(self):
        return {"count": self.count, "weights": self.weights}

    def load_state_dict(self, saved):
        self.count, self.weights = saved["count"], saved["weights"]


class Trainer:
    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, saved):
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])


def digest(tensors):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in tensors]
    return hashlib.sha256(b"".join(each.detach().double().numpy().tobytes() for each in whole)).hexdigest()[:16]
"""
HALVED = """
class Halved(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, like):
        made = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        made.half_ = like.half()
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].half_.copy_(args[1])
            return args[0]
        return function(*(each.half_.float() if isinstance(each, cls) else each for each in args), **kwargs or {})


class MasterWeights(MasterWeights):
    def remember(self, state, parameter):
        super().remember(state, parameter)
        state["moment"] = Halved(state["moment"])
"""
CLOCK = """
class MasterWeights(MasterWeights):
    def remember(self, state, parameter):
        super().remember(state, parameter)
        state["clock"] = object()
"""


@dataclass
class Recipe:
    seed: int
    world: int
    scaling: dict
    sync: str
    every: int
    interruptions: list  # drill points
    workers: int
    precision: str
    half_weights: bool
    shard: bool
    tied: bool
    batch_norm: bool
    optimizer: str
    second: str | None
    scheduler: str
    freezing: str
    at: int  # the step of the change, or of the wrong bit
    update: str
    weighted: bool
    average: str
    reference: bool
    evaluates: bool
    one_holder: bool
    flaw: str | None

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)

        def chance(share):
            return draw.random() < share

        every, (batch, micro_batch) = draw.choice([1, 2, 3]), draw.choice([(6, 2), (6, 6), (8, 3), (12, 2)])
        first = draw.randrange(1, STEPS)
        steps = [first, draw.randrange(first + 2, STEPS)] if first < STEPS - 2 and chance(0.25) else [first]
        recipe = cls(
            seed=seed,
            world=draw.choice([1, 1, 2, 2, 2, 3, 3]),
            scaling={"global_batch": batch, "device_batch": micro_batch},
            sync=draw.choice(["direct", "managed"]),
            every=every,
            interruptions=[
                f"{draw.choice(['term', 'term', 'kill', 'kill' if step % every else 'kill-saving'])}:{step}"
                for step in steps
            ],
            workers=draw.choice([0, 0, 0, 0, 1, 2]),
            precision=draw.choice(["float32", "float32", "bfloat16", "float16"]),
            half_weights=chance(0.15),
            shard=chance(0.15),
            tied=chance(0.3),
            batch_norm=chance(0.3),
            optimizer=draw.choice(list(OPTIMIZERS)),
            second=draw.choice([None, None, None, *SECOND_OPTIMIZERS]),
            scheduler=draw.choice(list(SCHEDULERS)),
            freezing=draw.choice(list(FREEZINGS)),
            at=draw.randrange(1, STEPS - 3),
            update=draw.choice(list(UPDATES)),
            weighted=chance(0.4),
            average=draw.choice(["none", *AVERAGES]),
            reference=chance(0.3),
            evaluates=chance(0.4),
            one_holder=chance(0.2),
            flaw=draw.choice(list(FLAWS)) if chance(0.2) else None,
        )
        recipe._give_the_flaw_its_chance()
        recipe._avoid_what_torch_refuses()
        return recipe

    def _give_the_flaw_its_chance(self):
        if self.flaw:
            self.shard = self.one_holder = self.half_weights = False
            self.precision, self.update = "float32", "clip"
        if self.flaw == "reference-made-late":
            self.every = 1
        if self.flaw in ("opaque-moments", "object-in-optimizer"):
            self.optimizer, self.second = "master", None
        if self.flaw in ("calls-the-inner-model", "wrong-bit", "unwrapped-parameter"):
            self.world, self.scaling = max(self.world, 2), {"global_batch": 6, "device_batch": 2}
        if self.flaw == "scheduler-left-out" and self.scheduler == "none":
            self.scheduler = "cosine"
        if self.flaw == "average-left-out" and self.average == "none":
            self.average = "ema"
        self.evaluates |= self.flaw == "best-left-out"
        self.reference |= str(self.flaw).startswith("reference")

    def _avoid_what_torch_refuses(self):
        if self.shard and self.optimizer in (*TORCHAO, "master", "adafactor", "fused", "asgd"):
            self.optimizer = "adam"
        if self.shard:
            self.second, self.average, self.tied, self.batch_norm = None, "none", False, False
        if self.half_weights:
            self.precision, self.batch_norm = "float32", False
        if self.sparse:
            self.tied = self.half_weights = False
        if self.precision == "float16" and self.update not in ("update", "clip"):
            self.update = "clip"
        if self.freezing.startswith("add-group") and self.scheduler == "one-cycle":
            self.scheduler = "lambda"

    @property
    def sparse(self):
        return str(self.second).startswith("sparse")

    def source(self):
        parts = [self._definitions(), self._set_up(), self._loop(), self._ending()]
        return "\n".join(line for part in parts for line in part.splitlines() if line.strip()) + "\n"

    def _definitions(self):
        samples = self.scaling["global_batch"] * (STEPS_PER_EPOCH - 1) + 2
        # FSDP needs every rank to run the same layers.
        text = f"SAMPLES, AT, RARE = {samples}, {self.at}, {not self.shard}\n{LIBRARY}"
        if self.optimizer in TORCHAO:
            text += "import torchao.optim\ntorch.compiler.set_stance('force_eager')\n"
        return text + {"opaque-moments": HALVED, "object-in-optimizer": CLOCK}.get(self.flaw, "")

    def _set_up(self):
        build = f"Net({self.sparse}, {self.tied}, nn.{'BatchNorm1d' if self.batch_norm else 'LayerNorm'})"
        build += ".bfloat16()" * self.half_weights
        apart = ["late."] * self.freezing.startswith("add-group") + ["embed."] * self.sparse
        apart += ["body.weight"] * (self.second == "muon")
        mine = f"[each for name, each in net.named_parameters() if not name.startswith({tuple(apart)})]"
        mine += " + [temperature]" * (self.flaw == "unwrapped-parameter")
        load = "if not job.resuming: " * (self.flaw == "reference-loaded-once") + "job.load_weights(net, path)"
        left_out = str(self.flaw).removesuffix("-left-out")
        return dedent(f"""
            job = runtime.init({self.seed}, precision={self.precision!r})
            path = f"pretrained-{{job.rank}}.pt"
            {f"torch.save({build}.state_dict(), path)" if self.reference else ""}
            net = {build}
            {"path = job.gather(path)[0]" if self.reference else ""}
            {load if self.reference else ""}
            reference = {"copy.deepcopy(net).requires_grad_(False).eval()" if self.reference else None}
            {FREEZINGS[self.freezing][0]}
            temperature = nn.Parameter(torch.ones(()))
            model = job.wrap(net, shard={"nn.Linear" if self.shard else None})
            optimizer = {OPTIMIZERS[self.optimizer].format(mine)}
            second = {SECOND_OPTIMIZERS.get(self.second)}
            optimizers = [optimizer, second] if second else [optimizer]
            scheduler = {SCHEDULERS[self.scheduler][0]}
            average = {AVERAGES[self.average][0]}
            best = {"job.best(model, mode='min')" if self.evaluates else None}
            state = dict(model=model, optimizer=optimizer, second=second, average=average, best=best)
            state["scheduler"] = scheduler
            state = {{name: each for name, each in state.items() if each is not None and name != {left_out!r}}}
            {self._one_holder() if self.one_holder else ""}
        """)

    def _one_holder(self):
        apart = ", 'scheduler': scheduler" if self.scheduler == "ours" else ""
        return f"state = {{'trainer': Trainer({{**state, 'model': net}}){apart}}}"

    def _loop(self):
        wrong_bit = "if step.index == AT and job.rank == 1: net.body.weight.data.view(torch.int32)[3, 5] ^= 1 << 12"
        late = "if step.index == 1: reference = copy.deepcopy(net).requires_grad_(False).eval()"
        evaluation = """
            if step.ends_epoch:
                with job.evaluating(model) as inner:
                    batches = job.shard(Sentences(), batch_size=9, collate=pad)
                    sizes = [inner(each).float().square().sum() for each in batches]
                best.offer(job.sum(size=sum(sizes))["size"] * (1 + step.epoch % 2))
                net.head.bias.data.mul_(1 - torch.rand(()).item() / 10)
        """
        return dedent(f"""
            for step in job.loop(Sentences(), epochs={EPOCHS}, state=state, collate=pad, workers={self.workers}):
                job.log(began=1)
                {late if self.flaw == "reference-made-late" else ""}
                {FREEZINGS[self.freezing][1]}
                {UPDATES[self.update][0]}
                for tokens in step:
                    with job.autocast():
                        logits = {"net" if self.flaw == "calls-the-inner-model" else "model"}(tokens).float()
                        {"logits = logits * temperature" if self.flaw == "unwrapped-parameter" else ""}
                        targets = tokens.roll(-1, 1).flatten()
                        loss = nn.functional.cross_entropy(logits, targets, ignore_index=-1)
                        {"loss = loss + (logits - reference(tokens)).square().mean() / 10" if self.reference else ""}
                    step.backward(loss{", weight=(targets >= 0).sum()" if self.weighted else ""})
                {UPDATES[self.update][1]}
                {SCHEDULERS[self.scheduler][1]}
                {AVERAGES[self.average][1]}
                {wrong_bit if self.flaw == "wrong-bit" else ""}
        """) + indent(dedent(evaluation) * self.evaluates, "    ")

    def _ending(self):
        averaged = {"none": "[]", "shadow": "average.weights"}.get(self.average, "average.parameters()")
        return dedent(f"""
            print("result of every rank:", digest([*net.parameters(), temperature]), digest({averaged}), flush=True)
            job.save_model(model)
        """)


if __name__ == "__main__":
    print(Recipe.of(int(sys.argv[1])).source())
