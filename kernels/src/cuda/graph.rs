//! Records a stream's work as a CUDA graph.
#![allow(unsafe_code)]

use std::sync::Arc;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::{self, CUgraphNodeType, CUstreamCaptureMode};
use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream};
use candle_core::{Result, bail};

pub(crate) struct Graph {
    recorded: Option<CudaGraph>,
    stream: Arc<CudaStream>,
}

impl Graph {
    /// What `work` queues, none of which has run. `None` if a replay could differ from another call: a copy from the
    /// host, for one, would read memory that is gone.
    pub fn record(stream: &Arc<CudaStream>, work: impl FnOnce() -> Result<()>) -> Result<Option<Self>> {
        if stream.context().is_managing_stream_synchronization() {
            return Ok(None);
        }
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        let outcome = work();
        let recorded = stream.end_capture(sys::CUgraphInstantiate_flags_enum(0)).w();
        let Ok(Some(recorded)) = outcome.and(recorded) else {
            // Another thread's call that waits for the whole GPU spoils a recording, and the frees in it. A fault of the
            // work's own shows again when it runs.
            _ = stream.context().check_err();
            return Ok(None);
        };
        let kinds = kinds_of_nodes(&recorded)?;
        let count = |kind| kinds.iter().filter(|&&own| own == kind).count();
        let allocations = count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC);
        if allocations != count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_FREE) {
            bail!("a tensor has outlived the recorded step that made it")
        }
        let plain =
            count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_KERNEL) + count(CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEMSET);
        Ok((plain + 2 * allocations == kinds.len()).then(|| Self { recorded: Some(recorded), stream: stream.clone() }))
    }

    pub fn launch(&self) -> Result<()> {
        self.recorded.iter().try_for_each(|recorded| recorded.launch().w())
    }
}

impl Drop for Graph {
    /// A graph's memory comes from a pool of its own, which training could not use.
    fn drop(&mut self) {
        let context = self.stream.context();
        context.record_err(self.stream.synchronize());
        self.recorded = None;
        // SAFETY: the device is a live context's, and only memory that no graph uses is given back.
        context.record_err(unsafe { sys::cuDeviceGraphMemTrim(context.cu_device()) }.result());
    }
}

fn kinds_of_nodes(graph: &CudaGraph) -> Result<Vec<CUgraphNodeType>> {
    let mut count = 0;
    // SAFETY: the graph is live, and without a list the driver only counts.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), std::ptr::null_mut(), &mut count) }.result().w()?;
    let mut nodes = vec![std::ptr::null_mut(); count.max(1)];
    let mut filled = nodes.len();
    // SAFETY: the list has room for so many.
    unsafe { sys::cuGraphGetNodes(graph.cu_graph(), nodes.as_mut_ptr(), &mut filled) }.result().w()?;
    let kind_of = |&node: &sys::CUgraphNode| {
        let mut kind = CUgraphNodeType::CU_GRAPH_NODE_TYPE_EMPTY;
        // SAFETY: the node belongs to the live graph.
        unsafe { sys::cuGraphNodeGetType(node, &mut kind) }.result().w().map(|()| kind)
    };
    nodes[..count].iter().map(kind_of).collect()
}
