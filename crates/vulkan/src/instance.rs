use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use ash::{ext, vk};

use crate::Card;

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// Why this machine has no Vulkan at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    NoLoader,
    NoDriver,
    Failed(String),
}

impl std::fmt::Display for Unavailable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Unavailable::NoLoader => f.write_str(
                "the Vulkan loader is not installed (the package is libvulkan1 on Debian and Ubuntu, vulkan-loader \
                 on Fedora)",
            ),
            Unavailable::NoDriver => f.write_str(
                "no Vulkan driver found a device (install mesa-vulkan-drivers for AMD and Intel cards, or NVIDIA's \
                 own driver)",
            ),
            Unavailable::Failed(cause) => write!(f, "Vulkan failed to start: {cause}"),
        }
    }
}

impl From<vk::Result> for Unavailable {
    fn from(result: vk::Result) -> Self {
        match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER | vk::Result::ERROR_INITIALIZATION_FAILED => Unavailable::NoDriver,
            other => Unavailable::Failed(format!("{other:?}")),
        }
    }
}

type Messages = Mutex<Vec<String>>;

pub struct Instance {
    pub(crate) raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
    /// Boxed because the messenger holds its address.
    messages: Box<Messages>,
    pub(crate) entry: ash::Entry,
}

impl Instance {
    pub fn new() -> Result<Arc<Instance>, Unavailable> {
        Instance::create(false)
    }

    /// With the validation layer and its synchronisation checks. Fails if the layer is not installed.
    pub fn validating() -> Result<Arc<Instance>, Unavailable> {
        Instance::create(true)
    }

    fn create(validate: bool) -> Result<Arc<Instance>, Unavailable> {
        // SAFETY: this loads the system's Vulkan loader, which `entry` keeps loaded for as long as the instance lives.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| Unavailable::NoLoader)?;
        // SAFETY: takes no arguments.
        let extensions = unsafe { entry.enumerate_instance_extension_properties(None) }?;
        let application = vk::ApplicationInfo::default().application_name(c"vkinfer").api_version(vk::API_VERSION_1_1);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut enabled = Vec::new();
        // Without this the loader hides MoltenVK.
        let portability = ash::khr::portability_enumeration::NAME;
        if extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(portability)) {
            enabled.push(portability.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let (layers, checks) =
            ([VALIDATION_LAYER.as_ptr()], [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION]);
        let mut features = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        if validate {
            enabled.extend([ext::debug_utils::NAME.as_ptr(), ext::validation_features::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers).push_next(&mut features);
        }
        // SAFETY: everything that `info` points to outlives the call.
        let raw = unsafe { entry.create_instance(&info.enabled_extension_names(&enabled), None) }?;
        let mut instance = Instance { raw, messenger: None, messages: Box::default(), entry };
        if validate {
            instance.listen()?;
        }
        Ok(Arc::new(instance))
    }

    /// Whether the validation layer is recent enough to accept `VK_KHR_cooperative_matrix`.
    pub fn can_validate_matrices(&self) -> bool {
        // SAFETY: takes no arguments.
        let layers = unsafe { self.entry.enumerate_instance_layer_properties() }.unwrap_or_default();
        let is_recent = |layer: &vk::LayerProperties| layer.spec_version >= vk::make_api_version(0, 1, 3, 260);
        layers.iter().any(|layer| layer.layer_name_as_c_str() == Ok(VALIDATION_LAYER) && is_recent(layer))
    }

    fn listen(&mut self) -> Result<(), vk::Result> {
        use vk::DebugUtilsMessageSeverityFlagsEXT as Severity;
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(keep_message))
            .user_data(std::ptr::from_ref::<Messages>(&self.messages).cast_mut().cast());
        // SAFETY: the extension is enabled, and `drop` destroys the messenger before `messages` goes.
        self.messenger = Some(unsafe { self.debug_utils().create_debug_utils_messenger(&info, None) }?);
        Ok(())
    }

    fn debug_utils(&self) -> ext::debug_utils::Instance {
        ext::debug_utils::Instance::new(&self.entry, &self.raw)
    }

    /// What the validation layer has reported since the last call.
    pub fn take_messages(&self) -> Vec<String> {
        std::mem::take(&mut self.messages.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// In the loader's order, and never empty.
    pub fn cards(self: &Arc<Self>) -> Result<Vec<Card>, Unavailable> {
        // SAFETY: the instance is alive.
        let handles = unsafe { self.raw.enumerate_physical_devices() }?;
        if handles.is_empty() {
            return Err(Unavailable::NoDriver);
        }
        Ok(handles.into_iter().enumerate().map(|(index, handle)| Card::query(self.clone(), index, handle)).collect())
    }
}

/// # Safety
/// `data` is valid for the call, and `messages` points to a live [`Messages`].
unsafe extern "system" fn keep_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    messages: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the caller's contract.
    let (text, messages) = unsafe { ((*data).message_as_c_str(), &*messages.cast::<Messages>()) };
    messages
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .push(text.unwrap_or_default().to_string_lossy().into_owned());
    vk::FALSE
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every card and device holds an `Arc` of the instance, so none is left.
        unsafe {
            if let Some(messenger) = self.messenger {
                self.debug_utils().destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}
