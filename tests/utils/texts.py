"""Model-written passages, and prompts made of them."""

PASSAGES = [
    "The lighthouse at Skerry Point was finished in 1874, after two winters of delay. Its lamp "
    "first burned whale oil, then paraffin, and has been electric since the cable reached the "
    "island. The tower is forty metres tall and is painted with three red bands. Keepers lived in "
    "the cottage at its foot until the light was automated, and the cottage is now a hostel for "
    "people who come to count seabirds in spring. Supplies still arrive by boat, weather allowing, "
    "and visitors are asked to carry their own drinking water across from the mainland.",
    "Sourdough bread rises without baker's yeast. A starter of flour and water, fed every day, "
    "collects wild yeasts and the bacteria that make the loaf taste sour. Dough ferments slowly "
    "when it is cold, so many bakers shape it in the evening and bake at dawn. Steam in the oven "
    "keeps the crust soft for the first minutes, which lets the loaf open along its cut. A good "
    "loaf sounds hollow when tapped, and should cool for an hour before anyone slices it, because "
    "the crumb is still setting while it is hot.",
    "Glaciers carve valleys with a broad floor and steep sides, quite unlike the narrow cut of a "
    "river. Rock frozen into the base of the ice does the grinding. Where a small glacier once "
    "joined a large one, its valley is left hanging high on the wall, and a waterfall often drops "
    "from it. Rubble pushed ahead of the ice remains as a ridge called a moraine. Such ridges can "
    "dam the meltwater, and many long mountain lakes were formed in exactly this way when the "
    "climate warmed and the ice withdrew.",
    "A violin has four strings, tuned in fifths. Its front is carved from spruce and its back from "
    "maple, and a small post wedged between them carries the vibration from one to the other. "
    "Moving that post by a millimetre changes the voice of the whole instrument. The bow is strung "
    "with horsehair, which would slide silently if it were not rubbed with rosin. Makers still "
    "join the parts with hide glue, since it is weaker than the wood and lets a repairer open the "
    "body without splitting anything that matters.",
    "Honeybees tell each other where food is by dancing on the comb. The angle of the dance from "
    "the vertical gives the direction relative to the sun, while its length gives the distance. In "
    "winter the colony gathers into a ball and shivers to keep the queen warm, living on stored "
    "honey. When a hive grows crowded, about half of the workers leave with the old queen. Scouts "
    "then inspect hollow trees for days, and the swarm moves only once enough of them agree on one "
    "place to build.",
]
QUESTION = "Question: How tall is the lighthouse? Answer with a few words only."


def make_user_message(order, question=QUESTION):
    text = "".join(f"{PASSAGES[index]}\n\n" for index in order)
    return [{"role": "user", "content": text + question}]


def make_chat_token_ids(tokenizer, order, question=QUESTION):
    messages = make_user_message(order, question)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)
