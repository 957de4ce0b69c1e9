"""The bookkeeping of SGLang's speculative decoding, in Python. None of it is attention."""

import ctypes


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * size, size) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * size, row, size)


def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, next_token, next_sibling, size, count):
    next_token.fill_(-1)
    next_sibling.fill_(-1)
    for request, rows in enumerate(mask.view(size, count, count).tolist()):
        for token in reversed(range(count)):
            ancestors = [each for each in range(token) if rows[token][each]]
            index[request, token] = request * count + token
            positions[request * count + token] = lengths[request] + len(ancestors)
            if ancestors:
                next_sibling[request, token] = next_token[request, ancestors[-1]]
                next_token[request, ancestors[-1]] = token


def assign_extend_cache_locs_cpu(requests, req_to_token, starts, ends, out, width):
    slots = [
        slot
        for row, start, end in zip(requests, starts, ends, strict=True)
        for slot in req_to_token[row, start:end].tolist()
    ]
    out[: len(slots)] = out.new_tensor(slots)


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, target_predict, **links):
    for request, index in enumerate(links["retrive_index"]):
        token, accepted = 0, 0
        while token >= 0:
            accept_index[request, accepted], accept_token_num[request] = index[token], accepted
            predicts[index[token]] = wanted = target_predict[request, token]
            token, accepted = links["retrive_next_token"][request, token], accepted + 1
            while token >= 0 and candidates[request, token] != wanted:
                token = links["retrive_next_sibling"][request, token]


def assign_req_to_token_pool_cpu(requests, req_to_token, starts, ends, slots, width):
    for row, start, own in zip(
        requests, starts, slots[: (ends - starts).sum()].split((ends - starts).tolist()), strict=True
    ):
        req_to_token[row, start : start + len(own)] = own


def fill_accept_out_cache_loc_cpu(accept_index, slots, out):
    accepted = accept_index[accept_index >= 0]
    out[: len(accepted)] = slots[accepted]


def fill_bonus_tokens_cpu(tokens, counts, out, width):
    out.copy_(tokens.view(-1, width).gather(1, counts.long()[:, None] - 1)[:, 0])
