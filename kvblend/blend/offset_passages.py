"""The model-written text on which the context offset is measured.

The passages share a subject, as retrieved passages do. Unrelated ones predict the error less well.
"""

INSTRUCTION = "Answer the question from the passages.\n\n"
PASSAGES = (
    "The bird reserve\n"
    "The southern cliffs of Tessary Island are a nature reserve. The most numerous bird there is "
    "the puffin, which nests in burrows in the soft turf along the cliff top. Guillemots and "
    "razorbills crowd the ledges below, and fulmars glide along the edge all day on stiff wings. "
    "The birds arrive in April and are gone by the middle of August, after which the cliffs seem "
    "strangely quiet. The colony was once close to vanishing. Rats had come ashore from a wreck, "
    "and they ate eggs and chicks faster than the birds could replace them.",
    "Dunmarrow Castle\n"
    "Dunmarrow Castle guards the eastern bay of Tessary Island from the top of a steep crag. It "
    "is built of red sandstone, which glows at sunrise and has been worn by the wind into ripples "
    "and hollows. The oldest part is the square keep, whose walls are thick enough to hold a "
    "staircase. A curtain wall and a gatehouse were added later, when raids from the sea became "
    "frequent. The castle was besieged twice and never taken. Its strength lay in its well, which "
    "was cut down through the crag to a spring below the level of the beach, and which has never "
    "run dry.",
    "Saltmarsh cheese\n"
    "The best known product of Tessary Island is a hard cheese called Saltmarsh. It is made from "
    "the milk of goats, which graze on the tidal meadows of the western shore. The herbs that "
    "they eat there, and the spray that settles on the grass, give the milk a faintly briny "
    "taste, so the dairy adds very little salt of its own. The morning's milk is warmed in copper "
    "vats and set with rennet. The curd is cut fine, pressed overnight in wooden moulds, and then "
    "wrapped in dried seaweed, which stains the rind a deep olive colour.",
    "The ferry\n"
    "One ferry links Tessary Island with the mainland. She is called the Silver Heron, and she "
    "carries three hundred passengers and forty cars. The crossing takes ninety minutes in fair "
    "weather. In summer there are four sailings a day in each direction, and in winter only one, "
    "which leaves the island before dawn so that people can do their errands and be home by dark. "
    "The route is not straight. A long sandbank lies across the direct line, and it moves a "
    "little with every winter storm, so the channel is surveyed each spring and the buoys are "
    "shifted to match.",
    "The Lantern Festival\n"
    "The great event of the year on Tessary Island is the Lantern Festival, which is held in "
    "November. It recalls a night when the fishing fleet was caught at sea by fog, and the people "
    "of the town stood along the shore with every lamp that they owned to guide the boats home. "
    "According to the story, not one boat was lost. Preparations begin weeks ahead. Families "
    "build their lanterns from willow rods and tissue paper, in the shapes of fish, ships, stars "
    "and sea monsters, and some are so large that they need six bearers.",
)
