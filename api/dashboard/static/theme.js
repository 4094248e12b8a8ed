// Light or dark: the system's choice until the user makes one. Not a module, so that it runs before the first paint.
{
  const system = matchMedia("(prefers-color-scheme: dark)");
  const usual = () => (system.matches ? "dark" : "light");
  const apply = () => {
    const theme = (document.documentElement.dataset.theme = localStorage.getItem("fusefleet.theme") ?? usual());
    document.getElementById("theme")?.replaceChildren(theme === "dark" ? "Light" : "Dark");
    dispatchEvent(new Event("themechange"));
  };
  apply();
  system.addEventListener("change", apply);
  addEventListener("DOMContentLoaded", () => {
    apply();
    document.getElementById("theme").onclick = () => {
      const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
      if (other === usual()) localStorage.removeItem("fusefleet.theme");
      else localStorage.setItem("fusefleet.theme", other);
      apply();
    };
  });
}
