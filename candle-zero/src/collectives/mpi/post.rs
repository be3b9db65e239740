//! The watchdog's lines as MPI messages, which never make the sender wait.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::mpsc;

use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::*;

use crate::collectives::monitor::{Lines, Note};

/// A message that MPI may still be reading. If it never leaves, it is never freed.
type Letter = ManuallyDrop<(Request<'static, [u8]>, Vec<u8>)>;

pub(super) struct Post {
    outbox: mpsc::Receiver<(usize, Vec<u8>)>,
    deliver: mpsc::Sender<(usize, Option<Note>)>,
    leaving: Vec<Letter>,
}

impl Post {
    pub fn new() -> (Self, Lines) {
        let ((hand_in, outbox), (deliver, inbox)) = (mpsc::channel(), mpsc::channel());
        let send = move |to, note: &Note| _ = hand_in.send((to, serde_json::to_vec(note).unwrap_or_default()));
        (Self { outbox, deliver, leaving: Vec::new() }, Lines { inbox, send: Box::new(send) })
    }

    /// Moves notes both ways. MPI keeps them apart from the same communicator's collectives.
    pub fn carry(&mut self) {
        let world = SimpleCommunicator::world();
        for (to, bytes) in self.outbox.try_iter() {
            // SAFETY: the bytes stay where they are, unchanged, until the request has completed: the `Letter` owns
            // them, and frees them only then.
            let view: &'static [u8] = unsafe { std::slice::from_raw_parts(bytes.as_ptr(), bytes.len()) };
            let request = world.process_at_rank(to as i32).immediate_send(StaticScope, view);
            self.leaving.push(ManuallyDrop::new((request, bytes)));
        }
        for (request, bytes) in std::mem::take(&mut self.leaving).into_iter().map(ManuallyDrop::into_inner) {
            self.leaving.extend(request.test().err().map(|request| ManuallyDrop::new((request, bytes))));
        }
        while let Some(message) = world.any_process().immediate_matched_probe() {
            let (bytes, status) = message.matched_receive_vec::<u8>();
            _ = self.deliver.send((status.source_rank() as usize, serde_json::from_slice(&bytes).ok()));
        }
    }
}
