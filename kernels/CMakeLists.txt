dpo_room(dpo_kernels .)
