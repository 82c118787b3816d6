//! A thread pool for jobs as short as a few microseconds.
//!
//! Each thread owns a contiguous run of a job's tasks, which keeps its memory reads sequential,
//! and steals from the far end of the others' runs when it is done. A job ends when its tasks do,
//! so a worker that is asleep, descheduled or lost in a `fork` holds nobody up.
#![allow(unsafe_code)]

use super::Team;
use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: u32 = 256;
/// Long enough to bridge the serial work between two jobs, since a wake-up takes tens of
/// microseconds.
const AWAKE: Duration = Duration::from_micros(300);

#[derive(Debug)]
pub(crate) struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    /// Stands in for the workers.
    team: Option<Team>,
    busy: AtomicBool,
}

#[derive(Debug, Default)]
struct Shared {
    queues: Vec<Queue>,
    /// Points to the current [`Job`] while `unfinished` is above zero.
    job: AtomicPtr<()>,
    unfinished: AtomicUsize,
    jobs_started: AtomicUsize,
    stopped: AtomicBool,
}

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    /// Runs `work` and keeps the job's first panic for later. This never unwinds, which would free
    /// the job under the other threads, or leave its caller waiting for ever.
    #[inline]
    fn contain(&self, work: impl FnOnce()) {
        let Err(payload) = catch_unwind(AssertUnwindSafe(work)) else { return };
        match &mut *self.panic.lock().unwrap_or_else(PoisonError::into_inner) {
            first @ None => *first = Some(payload),
            // Dropping a payload runs its code, which may panic in turn.
            Some(_) => std::mem::forget(payload),
        }
    }
}

/// A range of unclaimed tasks, its start in the low half and its end in the high half.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Queue(AtomicU64);

impl Queue {
    fn claim(&self, from_front: bool) -> Option<usize> {
        let bounds = |range: u64| (range as u32, (range >> 32) as u32);
        let shrink = |range| {
            let (start, end) = bounds(range);
            (start < end).then(|| if from_front { range + 1 } else { range - (1 << 32) })
        };
        let (start, end) = bounds(self.0.fetch_update(AcqRel, Relaxed, shrink).ok()?);
        Some(if from_front { start } else { end - 1 } as usize)
    }
}

impl Shared {
    fn work(&self, me: usize) {
        let mut done = 0;
        for owner in (me..self.queues.len()).chain(0..me) {
            while let Some(index) = self.queues[owner].claim(owner == me) {
                // SAFETY: `run` stores the pointer before it fills the queues and keeps the job
                // alive until `unfinished` is zero, which waits for this thread's `done`.
                let job = unsafe { &*self.job.load(Acquire).cast::<Job>() };
                job.contain(|| (job.task)(index));
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.fetch_sub(done, Release);
        }
    }

    fn serve(&self, me: usize) {
        let mut seen = 0;
        while !self.stopped.load(Acquire) {
            if poll_briefly(|| self.jobs_started.load(Acquire) != seen) {
                seen = self.jobs_started.load(Acquire);
                self.work(me);
                continue;
            }
            while self.jobs_started.load(Acquire) == seen && !self.stopped.load(Acquire) {
                thread::park();
            }
        }
    }
}

/// Whether `ready` came true within [`AWAKE`].
fn poll_briefly(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    let start = Instant::now();
    while start.elapsed() < AWAKE {
        if ready() {
            return true;
        }
        thread::yield_now();
    }
    false
}

impl Pool {
    fn without_workers(threads: usize, team: Option<Team>) -> Self {
        let queues = (0..threads).map(|_| Queue::default()).collect();
        let shared = Arc::new(Shared { queues, ..Shared::default() });
        Self { shared, workers: Vec::new(), team, busy: AtomicBool::new(false) }
    }

    pub(crate) fn on_team(&self, team: Team) -> Self {
        Self::without_workers(self.threads(), Some(team))
    }

    pub(crate) fn new(threads: usize) -> std::io::Result<Self> {
        let mut pool = Self::without_workers(threads, None);
        for me in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("halfbyte-{me}"));
            pool.workers.push(builder.spawn(move || shared.serve(me))?.thread().clone());
        }
        Ok(pool)
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.queues.len()
    }

    /// Calls `task` exactly once with each index below `tasks`.
    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let worth_sharing = self.threads() > 1 && (2..=u32::MAX as usize).contains(&tasks);
        if !worth_sharing || self.busy.swap(true, Acquire) {
            return (0..tasks).for_each(task);
        }
        let shared = &*self.shared;
        let job = Job { task, panic: Mutex::new(None) };
        shared.job.store((&raw const job).cast_mut().cast(), Release);
        shared.unfinished.store(tasks, Release);
        let edge = |owner: usize| (tasks as u64 * owner as u64).div_ceil(self.threads() as u64);
        for (owner, queue) in shared.queues.iter().enumerate() {
            queue.0.store(edge(owner) | edge(owner + 1) << 32, Release);
        }
        shared.jobs_started.fetch_add(1, Release);
        self.workers.iter().for_each(Thread::unpark);

        if let Some(team) = self.team {
            let arrived = AtomicUsize::new(0);
            let work = || shared.work(arrived.fetch_add(1, Relaxed) % self.threads());
            job.contain(|| team(self.threads(), &work));
        }
        shared.work(0);
        while !poll_briefly(|| shared.unfinished.load(Acquire) == 0) {}
        self.busy.store(false, Release);
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
    }

    /// Cuts a row-major matrix into patches of at most `height` × `width` and visits each.
    pub(crate) fn for_each_patch<T: Send>(
        &self,
        matrix: &mut [T],
        columns: usize,
        (height, width): (usize, usize),
        visit: impl Fn(Patch<T>) + Sync,
    ) {
        if matrix.is_empty() {
            return;
        }
        let rows = matrix.len() / columns;
        let across = columns.div_ceil(width);
        let origin = AtomicPtr::new(matrix.as_mut_ptr());
        self.run(rows.div_ceil(height) * across, &|index| {
            let top = index / across * height;
            let left = index % across * width;
            visit(Patch {
                origin: origin.load(Relaxed),
                stride: columns,
                rows: top..top + height.min(rows - top),
                columns: left..left + width.min(columns - left),
                matrix: PhantomData,
            });
        });
    }

    /// As [`for_each_patch`](Self::for_each_patch), with band `i` of the patches on the rows
    /// `edges[i]..edges[i + 1]`. `visit` also gets the band's index.
    pub(crate) fn for_each_band_patch<T: Send>(
        &self,
        matrix: &mut [T],
        columns: usize,
        (edges, width): (&[usize], usize),
        visit: impl Fn(usize, Patch<T>) + Sync,
    ) {
        assert!(edges.is_sorted() && edges.last() <= Some(&(matrix.len() / columns)));
        let across = columns.div_ceil(width);
        let origin = AtomicPtr::new(matrix.as_mut_ptr());
        self.run(edges.len().saturating_sub(1) * across, &|index| {
            let band = index / across;
            let left = index % across * width;
            let patch = Patch {
                origin: origin.load(Relaxed),
                stride: columns,
                rows: edges[band]..edges[band + 1],
                columns: left..left + width.min(columns - left),
                matrix: PhantomData,
            };
            visit(band, patch);
        });
    }

    /// Visits consecutive chunks of `len` values, with the index of each chunk's first value.
    pub(crate) fn for_each_chunk<T: Send>(
        &self,
        values: &mut [T],
        len: usize,
        visit: impl Fn(usize, &mut [T]) + Sync,
    ) {
        self.for_each_patch(values, values.len(), (1, len), |mut patch| {
            visit(patch.columns().start, patch.row(0));
        });
    }

    /// Maps `items` in parallel and returns the results in order.
    pub(crate) fn map<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        visit: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        let mut slots: Vec<_> = items.into_iter().map(|item| (Some(item), None)).collect();
        self.for_each_chunk(&mut slots, 1, |_, slot| slot[0].1 = slot[0].0.take().map(&visit));
        slots.into_iter().filter_map(|(_, result)| result).collect()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Workers are not joined: after a `fork` they do not exist.
        self.shared.stopped.store(true, Release);
        self.workers.iter().for_each(Thread::unpark);
    }
}

/// Exclusive access to a rectangle of a matrix.
pub(crate) struct Patch<'a, T> {
    origin: *mut T,
    stride: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    matrix: PhantomData<&'a mut [T]>,
}

impl<T> Patch<'_, T> {
    pub(crate) fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub(crate) fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The patch's part of row `row` of the matrix.
    #[inline]
    pub(crate) fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        let offset = row * self.stride + self.columns.start;
        // SAFETY: the pool borrows the matrix exclusively, keeps every patch inside it and makes
        // each once, and no two overlap.
        unsafe { std::slice::from_raw_parts_mut(self.origin.add(offset), self.columns.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_visited_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        for threads in [1, 2, 3, 9] {
            let pool = Pool::new(threads).unwrap();
            for round in 0..2000 {
                let (rows, columns) = (rng.usize(0..9), rng.usize(1..40));
                let mut matrix = vec![0; rows * columns];
                let size = (rng.usize(1..5), rng.usize(1..20));
                pool.for_each_patch(&mut matrix, columns, size, |mut patch| {
                    for row in patch.rows() {
                        for (column, value) in patch.columns().zip(patch.row(row)) {
                            *value += row * columns + column + 1;
                        }
                    }
                });
                assert!(matrix.into_iter().eq(1..=rows * columns));
                if round % 500 == 0 {
                    thread::sleep(AWAKE * 4);
                }
            }
        }
    }

    #[test]
    fn nested_and_concurrent_jobs_finish() {
        let pool = Pool::new(3).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..200 {
                        let sums = pool.map(0..4, |n| pool.map(0..n, |i| i).iter().sum::<usize>());
                        assert_eq!(sums, [0, 0, 1, 3]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_borrowed_team_of_any_size_finishes_the_job() {
        let too_many: Team = |threads, work| {
            thread::scope(|scope| (0..=threads).for_each(|_| drop(scope.spawn(work))));
        };
        for team in [too_many, |_, _| ()] {
            assert!(Pool::new(3).unwrap().on_team(team).map(0..50, |i| i).into_iter().eq(0..50));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        let pool = Pool::new(2).unwrap();
        let failing = || pool.map(0..64, |i| assert_ne!(i, 63));
        assert!(catch_unwind(AssertUnwindSafe(failing)).is_err());
        assert_eq!(pool.map(0..3, |i| i * 2), [0, 2, 4]);
    }

    #[test]
    fn a_job_ends_before_any_panic_leaves_it() {
        struct PanicsWhenDropped;
        impl Drop for PanicsWhenDropped {
            fn drop(&mut self) {
                panic!("a payload was dropped");
            }
        }
        let fresh = || Pool::new(3).unwrap();
        for pool in
            [fresh().on_team(|_, _| ()), fresh().on_team(|_, _| panic!("no threads")), fresh()]
        {
            let started = AtomicUsize::new(0);
            let task = |_| {
                started.fetch_add(1, Relaxed);
                resume_unwind(Box::new(PanicsWhenDropped))
            };
            std::mem::forget(catch_unwind(AssertUnwindSafe(|| pool.run(64, &task))).unwrap_err());
            assert_eq!(started.into_inner(), 64);
            assert!(!pool.busy.load(Relaxed));
        }
    }
}
