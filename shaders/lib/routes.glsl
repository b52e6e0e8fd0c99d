// Which experts the tokens go to. A choice is `token * used + rank`. Slots are the choices in order of expert, and a
// tile is a run of one expert's slots. The buffer is their two counts, then these entries, which hold four tables.

struct Route {
    uint token_of_slot;
    uint expert_of_choice;
    uint slot_of_choice;
    float weight_of_choice;
    uint expert_of_tile;
    uint first_of_tile;
    uint end_of_tile;
    float side_weight_of_token;
};

const uint MAX_EXPERTS = 1024, MAX_EXPERTS_USED = 64;
