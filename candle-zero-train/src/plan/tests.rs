//! Plans for GPUs that this machine need not have.

use candle_core::DType;
use candle_zero::Weights;
use candle_zero_models::ModelOptions;

use super::*;

/// For a LLaMA of 0.4 billion parameters, with the settings to give it.
fn planned(ranks: usize, limits: Limits) -> (Planner, Settings) {
    let config = serde_json::json!({
        "model_type": "llama", "num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 5632,
        "num_attention_heads": 16, "vocab_size": 1024, "max_position_embeddings": 4096,
    });
    let (spec, mut zero) =
        (candle_zero_models::ModelSpec::new(&config, &ModelOptions::default()).unwrap(), ZeroConfig::stage3());
    zero.dtype = DType::BF16;
    let outline = spec.outline(&zero, &Weights::random()).unwrap();
    let planner = Planner::new(outline, true, ranks, RowTokens::of([(4096, 0)]), limits);
    (planner, Settings { zero, batch_size: 2, accumulation: 1 })
}

fn of_gpu(bytes: u64) -> Limits {
    Limits { peak: Some(bytes), gpu: Some(bytes), ..Limits::default() }
}

#[test]
fn nccls_memory_must_fit_beside_the_pool() {
    let (planner, given) = planned(8, Limits::default());
    let peak = planner.estimate(&given).peak_bytes;
    let refusal = planned(8, of_gpu(peak)).0.resolve(given.clone(), false).unwrap_err().to_string();
    assert!(refusal.contains("with NCCL's own") && refusal.contains("would fit with"), "{refusal}");
    for bytes in (3..12).map(|gibibytes| gibibytes << 30) {
        let chosen = planner.estimate(&planned(8, of_gpu(bytes)).0.resolve(given.clone(), true).unwrap());
        assert!(chosen.nccl_bytes > 0 && chosen.peak_bytes + chosen.nccl_bytes < bytes, "{chosen:?} in {bytes}");
    }
}

#[test]
fn connected_ranks_need_free_memory_for_all_but_their_first_communicator() {
    let (planner, mut given) = planned(8, Limits::default());
    given.zero.shard_group_size = Some(4);
    let peak = planner.estimate(&given).peak_bytes;
    planner.check_fits(&given, peak + 2 * links::COMMUNICATOR_BYTES).unwrap();
    let refusal = planner.check_fits(&given, peak).unwrap_err().to_string();
    assert!(
        refusal.contains(&format!("only {} are free", gib(peak))) && refusal.contains("would fit with"),
        "{refusal}"
    );
}

#[test]
fn swap_holds_no_pinned_memory() {
    let (planner, mut given) = planned(1, Limits::default());
    (given.zero.offload_optimizer, given.zero.offload_weights) = (Placement::Host, Placement::Host);
    let shared = planner.estimate(&given).pinned_bytes;
    let mut alone = given.clone();
    alone.zero.host_only_update = true;
    let Estimate { host_bytes, pinned_bytes, .. } = planner.estimate(&alone);
    // The weights and the gradients, both in bf16.
    assert_eq!((pinned_bytes as f64 / planner.blueprint().parameters() as f64).round(), 4.0);
    let with_resident = |bytes| {
        let limits = Limits { host: Some(host_bytes), pinned: Some(bytes), ..Limits::default() };
        planned(1, limits).0.resolve(given.clone(), false)
    };
    assert!(shared > 2 * pinned_bytes && with_resident(pinned_bytes).unwrap().zero.host_only_update);
    assert!(with_resident(pinned_bytes / 2).unwrap_err().to_string().contains("pinned host memory"));
}

#[test]
fn only_what_leaves_a_host_goes_at_the_rate_between_hosts() {
    let links = Links { within_host: 300e9, between_hosts: Some(25e9) };
    assert_eq!([4, 8, 16].map(|size| links.ring(size, 8)), [300e9, 300e9, 200e9]);
    assert_eq!([8, 16].map(|size| links.all_to_all(size, 8)), [300e9, 25e9]);
    assert_eq!(
        [(4, 8), (4, 64), (8, 64)].map(|(size, ranks)| links.across_groups(size, ranks, 8)),
        [300e9, 50e9, 25e9]
    );
    assert_eq!(Links::default().ring(64, 8), 10e9);
}

fn t5_11b() -> candle_zero_models::ModelSpec {
    let config = serde_json::json!({
        "model_type": "t5", "d_model": 1024, "d_kv": 128, "d_ff": 65536, "num_layers": 24, "num_heads": 128,
        "vocab_size": 32128, "dropout_rate": 0.0, "decoder_start_token_id": 0,
    });
    candle_zero_models::ModelSpec::new(&config, &ModelOptions::default()).unwrap()
}

#[test]
fn auto_offloads_an_encoder_that_has_most_of_the_work() {
    let (spec, mut zero) = (t5_11b(), ZeroConfig::stage3());
    zero.dtype = DType::BF16;
    for (tokens, is_first) in [((2048, 256), true), ((256, 2048), false)] {
        let outline = spec.outline(&zero, &Weights::random()).unwrap();
        let planner = Planner::new(outline, true, 1, RowTokens::of([tokens]), of_gpu(78 << 30));
        let chosen = planner.resolve(Settings { zero: zero.clone(), batch_size: 8, accumulation: 1 }, true).unwrap();
        assert!(chosen.zero.offload_share < 1.0, "{chosen}");
        assert_eq!(chosen.to_string().contains("--offload-first-layers"), is_first, "{chosen}");
    }
}

/// A rehearsal of these settings on an H100 waited for collectives in 6.7% of its step.
#[test]
fn offloaded_first_layers_wait_for_the_gathers_of_the_others() {
    let mut zero = ZeroConfig::stage3();
    (zero.stage, zero.dtype, zero.accumulate_by_layer) = (candle_zero::Stage::Gradients, DType::BF16, Some(1));
    (zero.recompute, zero.keep_attention, zero.recompute_layers) = (true, true, Some(12));
    (zero.offload_optimizer, zero.offload_share, zero.offload_first_layers) = (Placement::Host, 0.11, true);
    let (limits, links) = (
        Limits { ranks_per_host: Some(8), ..of_gpu(78 << 30) },
        Links { within_host: 300e9, between_hosts: Some(25e9) },
    );
    let outline = t5_11b().outline(&zero, &Weights::random()).unwrap();
    let planner = Planner::new(outline, true, 64, RowTokens::of([(2048, 256)]), limits).with_links(links);
    let given = Settings { zero, batch_size: 4, accumulation: 2 };
    let StepTime { step_s, exposed_s } = planner.time(&given);
    assert!((exposed_s / step_s - 0.067).abs() < 0.01, "{exposed_s} of {step_s}");
    assert!(!planner.resolve(given, true).unwrap().zero.offload_first_layers);
}

/// The figures are those of rehearsals on an H100, with 300 GB/s within a host and 25 between hosts.
#[test]
fn t5_11b_is_planned_as_it_was_rehearsed() {
    let mut plain = ZeroConfig::stage3();
    (plain.dtype, plain.accumulate_by_layer) = (DType::BF16, Some(1));
    let [mut recomputed, mut encoder_alone, mut offloaded] = [(); 3].map(|()| plain.clone());
    (recomputed.recompute, encoder_alone.recompute) = (true, true);
    (encoder_alone.keep_attention, encoder_alone.recompute_layers) = (true, Some(24));
    (offloaded.offload_optimizer, offloaded.offload_share) = (Placement::Host, 0.85);
    let spec = t5_11b();
    for (ranks, zero, accumulation, gibibytes, seconds) in
        [(8, recomputed, 1, 37.9, 1.91), (64, encoder_alone, 1, 59.5, 1.72), (64, offloaded, 2, 74.7, 2.02)]
    {
        let (limits, mut links) = (Limits { ranks_per_host: Some(8), ..Limits::default() }, Links::default());
        (links.within_host, links.between_hosts) = (300e9, (ranks > 8).then_some(25e9));
        let outline = spec.outline(&zero, &Weights::random()).unwrap();
        let planner = Planner::new(outline, true, ranks, RowTokens::of([(2048, 256)]), limits).with_links(links);
        let settings = Settings { zero, batch_size: 8 / accumulation, accumulation };
        let (peak, time) =
            (planner.estimate(&settings).peak_bytes as f64 / f64::from(1 << 30), planner.time(&settings).step_s);
        assert!(
            (peak / gibibytes - 1.0).abs() < 0.05 && (time / seconds - 1.0).abs() < 0.1,
            "{settings}: {peak} {time}"
        );
    }
}
