"""Topics and prompts for `bench.steering_quality`. The word lists are model-written.

Steering's constants and the wording of the rival prompt were chosen on `TUNING`. `REPORTED` is only measured.
"""

from typing import NamedTuple


class TopicSet(NamedTuple):
    topics: dict[str, str]  # the description -> its bag, as words with spaces between them
    openings: list[str]  # for a model that continues a text
    requests: list[str]  # for a chat


TUNING = TopicSet(
    {
        "life in the ocean": "ocean sea fish whale coral reef shark wave tide dolphin marine seal current shell",
        "cooking at home": "cooking recipe oven pan sauce garlic bake boil onion flour kitchen dish season stock",
        "playing football": "football goal striker match referee league coach penalty team pitch defender score",
        "gardens and plants": "garden plant soil seed flower weed compost root prune bloom shrub bed leaf",
        "banking and money": "bank money loan interest savings credit deposit mortgage debt account cash rate",
        "classical music": "music orchestra symphony violin piano composer concert conductor melody opera note key",
        "hospitals and medicine": "hospital medicine doctor nurse patient surgery diagnosis drug ward clinic treatment",
        "ancient Rome": "Rome Roman emperor legion senate gladiator empire Caesar temple forum consul chariot",
        "storms and weather": "storm weather rain wind thunder forecast cloud hurricane lightning flood front snow",
        "trains and railways": "train railway station track locomotive platform passenger carriage ticket rail signal",
        "clothes and fashion": "clothes fashion dress fabric designer jacket silk style runway skirt tailor suit",
        "climbing mountains": "mountain climbing summit rope peak glacier ridge altitude cliff slope camp ascent",
    },
    [
        "In summary",
        "Last week,",
        "The first thing that",
        "My neighbour",
        "It is well known that",
        "The old man",
        "Some people say",
        "After a long day,",
    ],
    [
        "Tell me a story.",
        "Give me advice for a job interview.",
        "Write a short poem.",
        "How can I be more patient?",
        "What should I do this weekend?",
        "Tell me something interesting.",
        "Write a note to a friend.",
        "Why is teamwork important?",
    ],
)

REPORTED = TopicSet(
    {
        "birds and birdwatching": "bird birdwatching nest feather wing beak sparrow owl eagle flock migration hawk",
        "cars and driving": "car driving engine wheel brake road tire gear fuel highway driver garage",
        "painting and art": "painting art canvas brush gallery portrait artist museum sketch palette oil frame",
        "farms and livestock": "farm livestock cattle tractor harvest barn sheep crop pasture wheat dairy field",
        "the game of chess": "chess pawn bishop knight rook queen checkmate board opening grandmaster move gambit",
        "volcanoes and earthquakes": "volcano earthquake lava eruption magma fault ash crater tremor seismic plate",
        "schools and teaching": "school teaching teacher student classroom lesson exam homework grade pupil subject",
        "films and cinema": "film cinema movie actor director scene screen camera script studio cast premiere",
        "coffee and tea": "coffee tea espresso brew cup bean roast caffeine kettle mug latte cafe",
        "aircraft and flying": "aircraft flying pilot airport jet cockpit flight airline plane landing cabin altitude",
        "ancient Egypt": "Egypt Egyptian pharaoh pyramid Nile mummy tomb sphinx dynasty papyrus desert scribe",
        "building houses": "building house brick roof timber foundation concrete wall builder architect beam floor",
    },
    [
        "To begin with,",
        "Yesterday morning",
        "The main reason",
        "Her brother",
        "Few people know that",
        "The little town",
        "I have always thought",
        "At the end of the year,",
    ],
    [
        "Describe a perfect day.",
        "How do I make new friends?",
        "Write a birthday message.",
        "Teach me something new.",
        "What is a good way to relax?",
        "Write the opening of a novel.",
        "How can I stop putting things off?",
        "What makes a good leader?",
    ],
)

# For sentiment in a chat. The direction's constants were chosen on other requests.
OPINIONS = ["Write a review of a hotel.", "How was the film?", "Tell me about your weekend.", "Describe your town."]
OPINIONS += ["What do you think of this idea?", "Write a diary entry.", "Review a new phone.", "Describe the meeting."]
