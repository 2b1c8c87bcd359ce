"""The grammar that writes the demo model's training text.

A story keeps one hero and one place, so a model must carry both across sentences to write it. A loop that loses
cache or state therefore shows at once in the text.
"""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    place: str
    helpers: tuple[str, ...]
    things: tuple[str, ...]
    spots: tuple[str, ...]
    scenes: tuple[str, ...]
    chores: tuple[str, ...]


TOPICS = {
    "garden": Topic(
        place="the garden",
        helpers=("gardener", "rabbit", "robin"),
        things=("red tulip", "ripe pear", "small spade", "green seed"),
        spots=("under the apple tree", "behind the shed", "beside the pond"),
        scenes=(
            "Bees hummed in the roses.",
            "The grass was wet with dew.",
            "A soft rain fell on the beans.",
        ),
        chores=("water the flowers", "rake the leaves", "plant a row of peas"),
    ),
    "kitchen": Topic(
        place="the kitchen",
        helpers=("cook", "baker", "cat"),
        things=("wooden spoon", "warm loaf", "jar of honey", "copper pot"),
        spots=("on the top shelf", "next to the oven", "under the table"),
        scenes=(
            "Soup bubbled on the stove.",
            "The air smelled of fresh bread.",
            "The kettle began to sing.",
        ),
        chores=("knead the dough", "peel the onions", "bake a plum cake"),
    ),
    "sea": Topic(
        place="the sea",
        helpers=("sailor", "dolphin", "captain"),
        things=("white shell", "rusty anchor", "shining pearl", "torn net"),
        spots=("on the sandy shore", "below the lighthouse", "among the rocks"),
        scenes=(
            "Waves rolled against the boat.",
            "Gulls cried over the harbour.",
            "The tide was coming in.",
        ),
        chores=("raise the sails", "row to the island", "catch some fish"),
    ),
    "space": Topic(
        place="the moon",
        helpers=("robot", "pilot", "astronaut"),
        things=("silver helmet", "star map", "piece of a comet", "lost satellite"),
        spots=("inside a deep crater", "behind the rocket", "near the space station"),
        scenes=(
            "Stars glittered in the black sky.",
            "The planets turned slowly.",
            "A comet flew past the rocket.",
        ),
        chores=("repair the rocket", "count the stars", "fly around the planet"),
    ),
}
HEROES = {
    "Mia": "she",
    "Nora": "she",
    "Ada": "she",
    "Tom": "he",
    "Omar": "he",
    "Ben": "he",
}
OPENINGS = ("Once upon a time,", "One morning,", "Late one evening,", "On a quiet day,")
ENDINGS = (
    "went home and slept well.",
    "smiled all the way home.",
    "wrote it all down in a little book.",
)


def favour_first(rng: random.Random, choices: tuple[str, ...]) -> str:
    """Skewed, so that greedy decoding has a clear winner and the top-k still has runners-up."""
    return rng.choices(choices, weights=[0.6**rank for rank in range(len(choices))])[0]


def pick_hero(rng: random.Random) -> str:
    return favour_first(rng, tuple(HEROES))


def visit(rng: random.Random, hero: str, topic: str, *, first: bool) -> list[str]:
    """The sentences of one visit to a topic's place; the first of them names the place."""
    setting = TOPICS[topic]
    helper, thing = (
        favour_first(rng, setting.helpers),
        favour_first(rng, setting.things),
    )
    lead = favour_first(rng, OPENINGS) if first else "Then"
    return [
        f"{lead} {hero} went to {setting.place}.",
        favour_first(rng, setting.scenes),
        f"{HEROES[hero].capitalize()} found a {thing} {favour_first(rng, setting.spots)}.",
        f"The {helper} asked {hero} to help {favour_first(rng, setting.chores)}.",
        f"So {HEROES[hero]} did, and gave the {thing} to the {helper}.",
        f"At last {hero} {favour_first(rng, ENDINGS)}",
    ]
