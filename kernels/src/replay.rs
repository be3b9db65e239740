//! Repeats a run of small kernels without the host's cost of launching each.

use candle_core::{Device, Result};

/// Runs the same work again and again. On a GPU its second run is recorded as a CUDA graph, which later runs replay.
///
/// So the work must do the same each time, to tensors that stay where they are, and keep none that it makes after its
/// first run. Only those tensors' values may change.
#[derive(Default)]
pub struct Replay {
    runs: usize,
    #[cfg(feature = "cuda")]
    graph: Option<crate::cuda::Graph>,
}

impl Replay {
    /// Runs `work`, or its record. While a profile is taken nothing is recorded, so that the profile shows each op.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn run(&mut self, device: &Device, work: impl Fn() -> Result<()>) -> Result<()> {
        self.runs += 1;
        #[cfg(feature = "cuda")]
        if let Some(gpu) = crate::cuda::Gpu::of(device)? {
            if self.runs == 2 && !crate::profile::is_recording() {
                static SAID: std::sync::Once = std::sync::Once::new();
                self.graph = crate::cuda::Graph::record(&gpu.stream, &work)?;
                if self.graph.is_none() {
                    SAID.call_once(|| tracing::info!("generation is slower: this model's step cannot be a CUDA graph"));
                }
            }
            if let Some(graph) = &self.graph {
                return graph.launch();
            }
        }
        work()
    }
}
