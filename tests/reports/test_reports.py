"""Each re-created report that genscope names stays named, and every right twin stays clean."""

import pytest
from grade import all_cases, findings_of, grade

# docs/finding-causes.md says what kinds these are. One that comes to be named leaves the list.
UNNAMED = {
    "adapter_added_but_not_loaded",
    "answer_cut_by_the_prompts_length",
    "audio_not_repeated_for_beams",
    "batch_stops_only_on_joint_eos",
    "beams_reorder_a_layer_without_keys",
    "decoder_starts_from_the_pad_token",
    "eager_attention_reads_the_old_layout",
    "image_repeated_twice_for_beams",
    "imported_weights_keep_rotary_layout",
    "layers_share_keys_only_through_the_cache",
    "loader_keeps_the_default_rope_base",
    "min_p_measured_on_logits",
    "one_grid_for_timestamped_frames",
    "own_guess_fed_for_the_next_chunk",
    "penalty_rewards_negative_logits",
    "quantized_keys_in_bfloat16_cache",
    "session_misreads_a_fused_cache",
    "square_mask_for_second_chunk",
    "swapped_attention_lacks_a_new_argument",
    "temperature_compounds_in_beam_scores",
    "temperature_of_zero",
    "token_shift_reads_an_unwritten_state",
    "video_frames_share_one_time",
    "whisper_scores_of_another_beam",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", all_cases(), ids=lambda case: f"{case.kind}-{case.program.__name__}")
def test_report(case):
    assert findings_of(case, wrong=False) == []
    findings = findings_of(case, wrong=True)
    assert (grade(case, findings) == "named") == (case.program.__name__ not in UNNAMED), findings[:1]
