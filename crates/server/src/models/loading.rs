//! Loads models when they are asked for, and unloads them when they are in the way or their time is up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use vkinfer::{Engine, ErrorKind, Plan};

use super::{Lease, Models, Slot};
use crate::failure::Result;
use crate::{KeepAlive, blocking};

/// A model whose devices are all lost is loaded afresh this often, since a card may come back after a reset.
const REVIVAL_INTERVAL: Duration = Duration::from_secs(5);

impl Models {
    /// A `keep_alive` holds until the model is unloaded.
    pub async fn lease(self: &Arc<Models>, slot: &Arc<Slot>, keep_alive: Option<KeepAlive>) -> Result<Lease> {
        let lease = self.lease_slot(slot).await?;
        keep_alive.into_iter().for_each(|keep_alive| slot.stay.lock().keep_alive = keep_alive);
        Ok(lease)
    }

    pub(super) async fn lease_slot(self: &Arc<Models>, slot: &Arc<Slot>) -> Result<Lease> {
        let start = Instant::now();
        if let Some(lease) = Lease::of(self, slot).await {
            return Ok(lease);
        }
        // Apart, so that a client which leaves abandons no half-loaded model.
        let (models, slot) = (self.clone(), slot.clone());
        let loaded = tokio::spawn(async move { models.load(&slot).await }).await;
        let mut lease = loaded.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
        lease.load_time = start.elapsed();
        Ok(lease)
    }

    async fn load(self: &Arc<Models>, slot: &Arc<Slot>) -> Result<Lease> {
        let _first = slot.loading.lock().await;
        if let Some(lease) = Lease::of(self, slot).await {
            return Ok(lease);
        }
        let _alone = self.loading.lock().await;
        let trouble = slot.trouble();
        self.unload(slot).await;
        slot.stay.lock().trouble = trouble;
        let engine = loop {
            drop(self.closing.write().await);
            let loaded = self.slots().into_iter().filter_map(|other| Some((other.inspect(Engine::plan)?, other)));
            let (plans, others): (Vec<Arc<Plan>>, Vec<_>) = loaded.unzip();
            let builder = slot.builder.clone().beside(plans.iter().map(|plan| &**plan));
            let outcome = blocking(move || vkinfer::plan_together(&[builder])?[0].0.load()).await;
            let victim = others.iter().min_by_key(|other| (!other.is_idle(), other.stay.lock().last_used));
            match (outcome, victim) {
                (Err(error), Some(victim)) if error.kind() == ErrorKind::OutOfMemory => self.unload(victim).await,
                (outcome, _) => break outcome.map_err(|error| slot.load_failure(&error))?,
            }
        };
        let (plan, guard) = (engine.plan(), slot.gate.clone().read_owned().await);
        let (context, parallel) = (plan.context(), plan.parallel());
        tracing::info!("{} runs on {}: context {context}, {parallel} at once", slot.name, plan.summary());
        let mut stay = slot.stay.lock();
        (stay.engine, stay.trouble) = (Some(engine.clone()), None);
        drop(stay);
        Ok(Lease::new(self, slot, engine, guard))
    }

    /// Unloads it now, or else after the last request that it is answering.
    pub async fn dismiss(&self, slot: &Slot) {
        slot.stay.lock().keep_alive = KeepAlive(Duration::ZERO);
        self.expire(slot).await;
    }

    /// Waits for the requests that it is answering, and holds up new ones.
    async fn unload(&self, slot: &Slot) {
        let guard = slot.gate.clone().write_owned().await;
        self.close(slot, guard).await;
    }

    pub(super) async fn expire(&self, slot: &Slot) {
        let Ok(guard) = slot.gate.clone().try_write_owned() else { return };
        self.close(slot, guard).await;
    }

    async fn close(&self, slot: &Slot, guard: tokio::sync::OwnedRwLockWriteGuard<()>) {
        let engine = {
            let mut stay = slot.stay.lock();
            (stay.trouble, stay.keep_alive) = (None, slot.usual_stay);
            stay.engine.take()
        };
        if let Some(engine) = engine {
            let _turn = self.closing.read().await;
            blocking(move || drop((engine, guard))).await;
            tracing::info!("{} is unloaded", slot.name);
        }
    }

    /// Never returns.
    pub async fn revive(self: Arc<Models>) {
        loop {
            tokio::time::sleep(REVIVAL_INTERVAL).await;
            for slot in self.slots().iter().filter(|slot| slot.has_failed() || slot.stay.lock().trouble.is_some()) {
                drop(self.lease_slot(slot).await);
            }
        }
    }
}
